"""From an activation with positions to rows.

An activation is examples × features, examples × positions × features, or a feature map of
examples × channels × height × width (and so on).
"""

from collections.abc import Sequence
from typing import Literal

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


def joined_with_zeros(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Attention is as long as its batch's longest example, so the shorter are filled out."""
    if parts[0].ndim == 3:
        longest = max(each.shape[2] for each in parts)
        parts = [np.pad(x, [(0, 0), (0, 0), (0, longest - x.shape[2])]) for x in parts]
    return np.concatenate(parts)
