"""Measures that describe each layer with one number, and compare the two numbers.

They never look at which row is which, so shuffling the rows changes nothing.
"""

import math

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.measures.distances import Activations, squared_distances
from twinlens.lens.measures.registry import measure
from twinlens.lens.stats.moments import EXTRA, ONE, Layer, Moments


def require_directions(*layers: Layer) -> None:
    for layer in layers:
        if zeros := round(layer.sums[ONE, EXTRA]):
            raise Undefined(f"{zeros:,} of the rows of {layer.name} are all zeros, with no cosine")


@measure(
    needs="moments",
    range=(0, math.inf),
    direction="distance",
    symmetric=True,
    invariant_to=("permutation", "rotation"),
    source="Wang et al. 2022",
)
def magnitude_difference(moments: Moments) -> float:
    """The gap between the lengths of the two mean rows."""
    pair = moments["geometry"]
    return float(abs(np.linalg.norm(pair.x.mean) - np.linalg.norm(pair.y.mean)))


@measure(
    needs="moments",
    range=(0, 2),
    direction="distance",
    symmetric=True,
    invariant_to=("permutation", "rotation", "scaling"),
    source="Wang et al. 2022",
    views=("geometry", "directions"),
)
def concentricity_difference(moments: Moments) -> float:
    """The gap between the two layers' mean cosines of a row to their mean row.

    Undefined if a row, or the mean row, is all zeros.
    """
    pair, unit = moments["geometry"], moments["directions"]
    require_directions(unit.x, unit.y)
    return abs(_concentricity(pair.x, unit.x) - _concentricity(pair.y, unit.y))


def _concentricity(layer: Layer, unit: Layer) -> float:
    length = np.linalg.norm(layer.mean)
    if length <= 1e-12 * math.sqrt(layer.variance / layer.n):
        raise Undefined(f"the mean row of {layer.name} is zero, so it has no direction")
    return float(unit.mean @ layer.mean / length)


def _uniformity(x: Activations) -> float:
    total = sum(np.exp(-2 * block).sum() for _, block in squared_distances(x))
    return math.log(total / len(x) ** 2)


@measure(
    needs="rows",
    range=(0, math.inf),
    direction="distance",
    symmetric=True,
    invariant_to=("permutation", "rotation", "translation"),
    source="Wang and Isola 2020",
    prepare=_uniformity,
)
def uniformity_difference(x: float, y: float) -> float:
    """The gap between the two layers' log mean exp(−2d²), over all pairs of rows."""
    return abs(x - y)
