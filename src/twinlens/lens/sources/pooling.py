"""From an activation with positions to rows.

An activation is examples × features, examples × positions × features, or a feature map of
examples × channels × height × width (and so on).
"""

from typing import Any, Literal

import numpy as np
from jaxtyping import Bool

Pool = Literal["mean", "first", "last", "flatten", "positions", "words"]


def with_features_at(x: np.ndarray, axis: int | None) -> np.ndarray:
    """In one of those layouts, given which axis holds the features now."""
    return x if axis is None or x.ndim < 3 else np.moveaxis(x, axis, -1 if x.ndim == 3 else 1)


def by_position(x: np.ndarray) -> np.ndarray:
    """As examples × positions × features."""
    if x.ndim == 2:
        return x[:, None]
    return x if x.ndim == 3 else x.reshape(*x.shape[:2], -1).swapaxes(1, 2)


def to_rows(
    x: np.ndarray, pool: str, real: Bool[np.ndarray, "example position"] | None = None
) -> np.ndarray:
    """One row for each example, or with `"positions"` for each position that is `real`."""
    if x.ndim == 2 or (pool == "flatten" and real is None):
        return x.reshape(len(x), -1)
    x = by_position(x)
    real = np.ones(x.shape[:2], bool) if real is None else real
    if pool == "positions":
        return np.asarray(x[real])
    if pool in ("first", "last"):
        places = real.argmax(axis=1) if pool == "first" else -1 - real[:, ::-1].argmax(axis=1)
        return np.asarray(x[np.arange(len(x)), places])
    if pool == "mean":
        return np.asarray(x.mean(axis=1, where=real[:, :, None], dtype=np.float64))
    # Flattened with the padding last and zero, so that the side it was on does not matter.
    order = np.argsort(~real, axis=1, kind="stable")[:, :, None]
    return np.take_along_axis(np.where(real[:, :, None], x, 0), order, axis=1).reshape(len(x), -1)


class FirstPosition:
    """How much of the pooled rows' variance is due to each example's first position.

    GPT-2's is so large that its mean over a text mostly tells the text's length.
    """

    def __init__(self) -> None:
        self._count = 0
        self._sums: list[Any] = [0, 0]
        self._squares = np.zeros(2)

    def add(self, x: np.ndarray, real: np.ndarray | None, pooled: np.ndarray, pool: str) -> None:
        lengths = np.full(len(x), x.shape[1]) if real is None else real.sum(axis=1)
        long = lengths >= 4  # in a shorter one, any position counts for much
        due = to_rows(x, "first", real)[long].astype(np.float64)
        pooled = pooled[long].astype(np.float64)
        if pool == "mean":  # the mean, less the mean without it
            due = (due - pooled) / (lengths[long, None] - 1)
        self._count += len(due)
        for place, rows in enumerate((due, pooled)):
            self._sums[place] += rows.sum(axis=0)
            self._squares[place] += np.vdot(rows, rows)

    @property
    def share(self) -> float:
        centres = np.array([np.vdot(each, each) for each in self._sums]) / max(self._count, 1)
        due, whole = self._squares - centres
        return float(due / whole) if self._count >= 10 and whole > 1e-9 * self._squares[1] else 0
