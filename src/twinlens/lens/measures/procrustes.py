"""Measures that first turn one layer to fit the other as well as it can: Procrustes analysis."""

import math
from functools import partial

import numpy as np

from twinlens.lens.measures.registry import SHAPE, measure
from twinlens.lens.measures.spread import require_directions
from twinlens.lens.stats.moments import ONE, Moments

_after_rotation = partial(measure, needs="moments", symmetric=True, invariant_to=SHAPE)


@_after_rotation(range=(0, 1), source="Ding et al. 2021")
def procrustes(moments: Moments) -> float:
    """The fit after the best rotation: s = ‖XcᵀYc‖ (nuclear) / (‖Xc‖ ‖Yc‖).

    Ding et al. report the distance 2 − 2s.
    """
    pair = moments["geometry"]
    return min(1.0, pair.nuclear_norm / math.sqrt(pair.x.variance * pair.y.variance))


@_after_rotation(range=(0, math.sqrt(2)), direction="distance", source="Williams et al. 2021")
def procrustes_distance(moments: Moments) -> float:
    """√(2 − 2s), where s is `procrustes`. A true metric."""
    return math.sqrt(2 - 2 * procrustes(moments))


@_after_rotation(range=(0, math.pi / 2), direction="distance", source="Williams et al. 2021")
def angular_shape_distance(moments: Moments) -> float:
    """arccos s, where s is `procrustes`. A true metric."""
    return math.acos(procrustes(moments))


@_after_rotation(
    range=(0, math.inf),
    direction="distance",
    invariant_to=("permutation", "rotation", "translation"),
    source="Williams et al. 2021",
    grows=0.5,
)
def size_shape_distance(moments: Moments) -> float:
    """The least ‖Xc − Yc·Q‖ over rotations Q, in the layers' own units."""
    pair = moments["geometry"]
    return math.sqrt(max(0, pair.x.variance + pair.y.variance - 2 * pair.nuclear_norm))


@_after_rotation(
    range=(-1, 1),
    invariant_to=("permutation", "rotation", "scaling"),
    source="Hamilton et al. 2016",
    views=("geometry", "directions"),
)
def aligned_cosine(moments: Moments) -> float:
    """The mean cosine between matching rows, after the rotation that best fits the raw rows.

    Undefined if a row is all zeros.
    """
    pair, unit = moments["geometry"], moments["directions"]
    require_directions(unit.x, unit.y)
    raw_cross = pair.cross + pair.n * np.outer(pair.x.mean, pair.y.mean)
    left, strengths, right = np.linalg.svd(raw_cross, full_matrices=False)
    fitted = strengths > 1e-14 * strengths[0]  # the fit says nothing about the other directions
    return float(np.vdot(left[:, fitted] @ right[fitted], unit.sums[:ONE, :ONE]) / pair.n)
