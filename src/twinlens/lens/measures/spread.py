"""Measures that describe each layer with one number, and compare the two numbers.

They never look at which row is which, so shuffling the rows changes nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Shortcuts, Value
from twinlens.lens.measures import distances
from twinlens.lens.measures.distances import Activations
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


class Uniformity(NamedTuple):
    value: float
    saturated: bool
    """Its rows are so far apart that only each one's pair with itself counts."""


def _uniformity(x: Activations, *, unit_rows: bool = False) -> Uniformity:
    rows, n = distances.unit_rows(x) if unit_rows else x, len(x)
    total = sum(np.exp(-2 * block).sum() for _, block in distances.squared_distances(rows))
    if unit_rows:
        return Uniformity(math.log((total - n) / (n * (n - 1))), saturated=False)
    return Uniformity(math.log(total / n**2), saturated=total < 1.1 * n)


@measure(
    needs="rows",
    range=(0, math.inf),
    direction="distance",
    symmetric=True,
    invariant_to=("permutation", "rotation", "translation"),
    source="Wang and Isola 2020",
    prepare=_uniformity,
    shortcuts=Shortcuts(
        reorder=lambda own, order: own, needs_features=lambda options: options["unit_rows"]
    ),
)
def uniformity_difference(x: Uniformity, y: Uniformity) -> float:
    """The gap between the two layers' log mean exp(−2d²), over all pairs of rows.

    That is the ReSi benchmark's form. Wang and Isola's, with `unit_rows`, scales each row to length
    1 and leaves out its pair with itself, and so suits layers of any size.
    """
    note = "says little: rows so far apart all count as 0; set unit_rows=true"
    return Value(abs(x.value - y.value), note if x.saturated or y.saturated else "")
