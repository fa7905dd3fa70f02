"""Measures that match single neurons, and so notice a rotation."""

import math
from functools import partial

import numpy as np
import scipy

from twinlens.lens.measures.registry import measure
from twinlens.lens.stats.moments import Matrix, Moments


def _correlations(moments: Moments) -> Matrix:
    """Between each neuron of X and each of Y. A dead neuron has none, and is left out."""
    pair = moments["columns"]
    x, y = pair.x, pair.y
    scale = np.outer(x.column_norms[x.varying], y.column_norms[y.varying])
    return np.asarray(pair.cross[np.ix_(x.varying, y.varying)] / scale)


_on_neurons = partial(measure, needs="moments", symmetric=True, views=("columns",))


@_on_neurons(
    range=(-1, 1), invariant_to=("permutation", "scaling", "translation"), source="Li et al. 2016"
)
def hard_match(moments: Moments) -> float:
    """The mean signed correlation of neurons, under their best one-to-one matching."""
    correlations = _correlations(moments)
    matching = scipy.optimize.linear_sum_assignment(correlations, maximize=True)
    return float(correlations[matching].mean())


@_on_neurons(
    range=(-1, 1), invariant_to=("permutation", "scaling", "translation"), source="Li et al. 2016"
)
def soft_match(moments: Moments) -> float:
    """Each neuron's signed correlation with its best partner, averaged over both directions."""
    correlations = _correlations(moments)
    return float(correlations.max(axis=0).mean() + correlations.max(axis=1).mean()) / 2


@_on_neurons(
    range=(0, math.inf),
    direction="distance",
    invariant_to=("permutation",),
    source="Williams et al. 2021",
    grows=0.5,
)
def permutation_distance(moments: Moments) -> float:
    """The least ‖X − Y·P‖ over orderings P of the columns, the narrower padded with zeros."""
    pair = moments["columns"]
    width = max(pair.cross.shape)

    def padded(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, width - size) for size in values.shape])

    # The means are kept apart from the rest, so that a shared offset cancels exactly.
    gaps = np.subtract.outer(padded(pair.x.mean), padded(pair.y.mean))
    spreads = np.add.outer(padded(np.diag(pair.x.scatter)), padded(np.diag(pair.y.scatter)))
    costs = spreads - 2 * padded(pair.cross) + pair.n * gaps**2
    return math.sqrt(max(0, costs[scipy.optimize.linear_sum_assignment(costs)].sum()))
