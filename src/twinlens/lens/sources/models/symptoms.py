"""What the arrays of a probe's trials can show."""

import math

import numpy as np

from twinlens.lens.sources.pooling import by_position

_DOMINANT = 25
"""Times the other positions' variance. GPT-2's first position has over a thousand."""


def gap(x: np.ndarray, y: np.ndarray) -> float:
    """The greatest distance between two arrays' rows, as a share of the rows' length."""
    if x.shape != y.shape:
        return math.inf
    if x.dtype.kind not in "f":  # predicted classes
        return float((x != y).any())
    x, y = (np.nan_to_num(by_position(z), posinf=0, neginf=0) for z in (x, y))
    lengths = np.linalg.norm(y, axis=-1)
    scale = lengths + 0.01 * lengths.mean() + 1e-30
    return float((np.linalg.norm(x - y, axis=-1) / scale).max(initial=0))


def first_dominates(x: np.ndarray, real: np.ndarray | None) -> bool:
    """Whether it lies so far from the others that a mean would mostly tell an example's length."""
    real = np.ones(x.shape[:2], bool) if real is None else real
    first = real & (real.cumsum(axis=1) == 1)
    others = x[real & ~first].astype(np.float64)
    if len(others) < 3 or not np.isfinite(x[real]).all():
        return False
    distance = np.square(x[first] - others.mean(axis=0)).mean()
    return bool(distance > _DOMINANT * others.var(axis=0).mean() > 0)
