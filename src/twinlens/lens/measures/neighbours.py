"""Measures of local structure: do the same rows sit near each other in both layers?

Nearness is by cosine. A row is not its own neighbour, and a tie goes to the earlier row.
"""

from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from jaxtyping import Int

from twinlens.errors import BadRow, Undefined
from twinlens.lens.declarations import Invariance, Only
from twinlens.lens.measures.distances import Activations, squared_distances, unit_rows
from twinlens.lens.measures.registry import measure

ANGLES: tuple[Invariance, ...] = ("permutation", "rotation", "scaling")


class Neighbours(NamedTuple):
    directions: Activations
    nearest: Int[np.ndarray, "row k"]
    """Nearest first."""


def _neighbours(
    x: Activations, *, k: Annotated[int, Only("from 1 to 1000", lambda k: 1 <= k <= 1000)] = 10
) -> Neighbours:
    if k >= len(x) - 1:
        raise Undefined(f"with k = {k} all {len(x)} rows are neighbours; lower k or add rows")
    directions, nearest = unit_rows(x), []
    for start, block in squared_distances(directions):
        own = np.arange(len(block))
        block[own, start + own] = np.inf
        rows, others = np.nonzero(block <= np.partition(block, k - 1)[:, [k - 1]])
        order = np.lexsort((others, block[rows, others], rows))
        nearest.append(others[order][np.searchsorted(rows, own)[:, None] + np.arange(k)])
    return Neighbours(directions, np.concatenate(nearest))


def _rank_in(x: Neighbours, y: Neighbours) -> Int[np.ndarray, "row k"]:
    """Each of X's neighbours' rank among the same row's in Y, from 1; 0 if it is not one."""
    n, k = x.nearest.shape
    wanted, offered = (side.nearest + n * np.arange(n)[:, None] for side in (x, y))
    order = np.argsort(offered, axis=None)
    found = order[np.minimum(np.searchsorted(offered.ravel()[order], wanted), n * k - 1)]
    return np.where(offered.ravel()[found] == wanted, found % k + 1, 0)


_on_neighbours = partial(
    measure, needs="rows", range=(0, 1), symmetric=True, invariant_to=ANGLES, prepare=_neighbours
)


@_on_neighbours(source="Huh et al. 2024")
def mutual_knn(x: Neighbours, y: Neighbours) -> float:
    """The mean share of a row's k nearest neighbours that both layers agree on."""
    return float(np.mean(_rank_in(x, y) > 0))


@_on_neighbours(source="Wang et al. 2022")
def knn_jaccard(x: Neighbours, y: Neighbours) -> float:
    """The mean size of the intersection of a row's two sets of neighbours, over their union's."""
    shared = np.count_nonzero(_rank_in(x, y), axis=1)
    return float(np.mean(shared / (2 * x.nearest.shape[1] - shared)))


@_on_neighbours(source="Wang et al. 2022")
def rank_similarity(x: Neighbours, y: Neighbours) -> float:
    """Credit for shared neighbours, more when they are near and equally near in both layers.

    A row with m shared neighbours, at ranks r and r′, scores Σ 2/((1 + |r − r′|)(r + r′)) over
    1 + ½ + … + 1/m; with none, it scores 0.
    """
    other = _rank_in(x, y)
    own = np.arange(1, other.shape[1] + 1)
    credit = np.sum((other > 0) * 2 / ((1 + np.abs(own - other)) * (own + other)), axis=1)
    best = np.cumsum(1 / own)[np.maximum(np.count_nonzero(other, axis=1), 1) - 1]
    return float(np.mean(credit / best))


@_on_neighbours(source="Hamilton et al. 2016")
def second_order_cosine(x: Neighbours, y: Neighbours) -> float:
    """The mean cosine between a row's two lists of cosine distances, to its neighbours in either.

    Undefined if a row is identical to all of those neighbours.
    """
    union = np.hstack([x.nearest, y.nearest])
    once = np.hstack([_rank_in(x, y) == 0, np.ones(y.nearest.shape, bool)])
    first, second = (
        once * np.stack([np.sum((rows - rows[other]) ** 2, axis=1) for other in union.T], axis=1)
        for rows in (x.directions, y.directions)
    )
    lengths = np.linalg.norm([first, second], axis=2)
    if (alone := lengths.min(axis=0) < 1e-28).any():
        raise BadRow(int(alone.argmax()), "points the same way as all its neighbours; raise k")
    return float(np.mean(np.sum(first * second, axis=1) / lengths.prod(axis=0)))
