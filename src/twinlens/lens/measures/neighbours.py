"""Measures of local structure: do the same rows sit near each other in both layers?

Nearness is by cosine, and a row is not its own neighbour. Any one rule for ties, such as the
earlier row, would be shared by both layers and so invent agreement. So each breaks them in a
random order of its own.
"""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, NamedTuple

import numpy as np
import scipy
from jaxtyping import Int

from twinlens.errors import BadRow, Undefined
from twinlens.lens.declarations import Invariance, Only, Shortcuts, Value
from twinlens.lens.measures.distances import Activations, distinct_directions, squared_distances
from twinlens.lens.measures.registry import measure
from twinlens.support.randomness import stream

ANGLES: tuple[Invariance, ...] = ("permutation", "rotation", "scaling")


class Neighbours(NamedTuple):
    directions: Activations
    nearest: Int[np.ndarray, "row k"]
    """Nearest first."""
    otherwise: Int[np.ndarray, "row k"]
    """The same, with ties broken in another order."""

    def reordered(self, order: np.ndarray) -> "Neighbours":
        places = np.argsort(order)
        return Neighbours(self.directions[order], *(places[own[order]] for own in self[1:]))


def _neighbours(
    x: Activations, *, k: Annotated[int, Only("from 1 to 1000", lambda k: 1 <= k <= 1000)] = 10
) -> Neighbours:
    if k >= len(x) - 1:
        raise Undefined(f"with k = {k} all {len(x)} rows are neighbours; lower k or add rows")
    directions, rng, nearest = distinct_directions(x), stream("ties"), []
    for start, block in squared_distances(directions):
        own = np.arange(len(block))
        block[own, start + own] = np.inf
        rows, others = np.nonzero(block <= np.partition(block, k - 1)[:, [k - 1]])
        firsts = np.searchsorted(rows, own)[:, None] + np.arange(k)
        orders = (
            np.lexsort((keys, block[rows, others], rows)) for keys in rng.random((2, len(rows)))
        )
        nearest.append([others[order][firsts] for order in orders])
    return Neighbours(directions, *np.concatenate(nearest, axis=1))


def _with_ties_apart(
    formula: Callable[[Neighbours, Neighbours], float],
) -> Callable[[Neighbours, Neighbours], float]:
    @wraps(formula)
    def scored(x: Neighbours, y: Neighbours) -> float:
        tied = np.mean([(each.nearest != each.otherwise).any(axis=1) for each in (x, y)])
        if not tied:
            return formula(x, y)
        other_x, other_y = (each._replace(nearest=each.otherwise) for each in (x, y))
        note = f"ties, broken at random, decide the neighbours of {tied:.0%} of the rows"
        return Value((formula(x, other_y) + formula(other_x, y)) / 2, note if tied > 0.05 else "")

    return scored


def _rank_in(x: Neighbours, y: Neighbours) -> Int[np.ndarray, "row k"]:
    """Each of X's neighbours' rank among the same row's in Y, from 1; 0 if it is not one."""
    n, k = x.nearest.shape
    wanted, offered = (side.nearest + n * np.arange(n)[:, None] for side in (x, y))
    order = np.argsort(offered, axis=None)
    found = order[np.minimum(np.searchsorted(offered.ravel()[order], wanted), n * k - 1)]
    return np.where(offered.ravel()[found] == wanted, found % k + 1, 0)


_on_neighbours = partial(
    measure,
    needs="rows",
    range=(0, 1),
    symmetric=True,
    invariant_to=ANGLES,
    prepare=_neighbours,
    shortcuts=Shortcuts(reorder=Neighbours.reordered, resists_outliers=True),
)


@_on_neighbours(source="Huh et al. 2024")
@_with_ties_apart
def mutual_knn(x: Neighbours, y: Neighbours) -> float:
    """The mean share of a row's k nearest neighbours that both layers agree on."""
    return float(np.mean(_rank_in(x, y) > 0))


@_on_neighbours(source="Wang et al. 2022")
@_with_ties_apart
def knn_jaccard(x: Neighbours, y: Neighbours) -> float:
    """The mean size of the intersection of a row's two sets of neighbours, over their union's."""
    shared = np.count_nonzero(_rank_in(x, y), axis=1)
    return float(np.mean(shared / (2 * x.nearest.shape[1] - shared)))


@_on_neighbours(source="Wang et al. 2022")
@_with_ties_apart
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
@_with_ties_apart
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


@_on_neighbours(source="Huh et al. 2024", range=(-1, 1), symmetric=False)
@_with_ties_apart
def cknna(x: Neighbours, y: Neighbours) -> float:
    """Debiased CKA of the cosines, keeping only those between rows that are neighbours in both.

    As in its authors' code, the lists of neighbours are not made symmetric, so the two orders
    differ slightly.
    """
    own = _local_hsic(x, x), _local_hsic(y, y)
    if x.nearest.shape[1] < 2 or min(own) <= 0:
        raise Undefined("its neighbourhoods are too small or too alike; change k")
    return _local_hsic(x, y) / math.sqrt(own[0] * own[1])


def _local_hsic(x: Neighbours, y: Neighbours) -> float:
    n, (rows, places) = len(x.nearest), np.nonzero(_rank_in(x, y))
    others = x.nearest[rows, places]
    a, b = (
        scipy.sparse.csr_array((_cosines(each, x.nearest)[rows, places], (rows, others)), (n, n))
        for each in (x, y)
    )
    paths = a.sum(axis=0) @ b.sum(axis=1)
    return float((a * b.T).sum() + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * paths / (n - 2))


def _cosines(layer: Neighbours, others: Int[np.ndarray, "row k"]) -> np.ndarray:
    rows = layer.directions
    return np.column_stack([np.einsum("ij,ij->i", rows, rows[each]) for each in others.T])
