"""How well one layer predicts another on rows that the regression has not seen."""

import math
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.measures.distances import Activations
from twinlens.lens.measures.registry import SHAPE, measure
from twinlens.lens.stats.moments import principal_axes

FOLDS = 5
PENALTIES = np.logspace(-9, 2, 23)
"""As multiples of the predicting layer's sum of squares."""


class Fit(NamedTuple):
    """Some training rows' principal components, which serve every target and penalty."""

    training: np.ndarray
    variances: np.ndarray
    scores: np.ndarray
    """Of all the rows."""


class Folded:
    """A layer's rows in folds of whole groups. It is decomposed only if it has to predict."""

    def __init__(self, x: Activations, blocks: np.ndarray) -> None:
        self.rows = x - x.mean(axis=0)
        self.folds = np.unique(blocks, return_inverse=True)[1] % FOLDS
        self.nbytes = x.nbytes + 15 * 8 * len(x) * min(x.shape)

    @cached_property
    def fits(self) -> dict[tuple[int, ...], Fit]:
        """Without each fold, and without each two."""
        folds = range(self.folds.max() + 1)
        if len(folds) < 3:
            raise Undefined("choosing the penalty takes at least 3 groups")
        return {out: self._fit(out) for size in (1, 2) for out in combinations(folds, size)}

    def _fit(self, left_out: tuple[int, ...]) -> Fit:
        training = ~np.isin(self.folds, left_out)
        x = self.rows - self.rows[training].mean(axis=0)
        own = x[training]
        if own.shape[1] <= len(own):
            variances, axes = principal_axes(own.T @ own)
            return Fit(training, variances, x @ axes)
        gram = x @ own.T
        variances, vectors = principal_axes(gram[training])
        return Fit(training, variances, gram @ vectors / np.sqrt(variances))

    def errors(self, y: Activations, fold: int, also_without: int | None = None) -> np.ndarray:
        """The squared error on one fold, for each penalty."""
        fit = self.fits[tuple(sorted({fold} if also_without is None else {fold, also_without}))]
        y, test = y - y[fit.training].mean(axis=0), self.folds == fold
        learned, unseen = fit.scores[fit.training].T @ y[fit.training], fit.scores[test]
        shrinking = 1 / (fit.variances + PENALTIES[:, None] * np.sum(self.rows**2))
        right = np.sum((unseen.T @ y[test]) * learned, axis=1)
        size = (unseen.T @ unseen) * (learned @ learned.T)
        predicted = np.sum(shrinking @ size * shrinking, axis=1)
        return np.asarray(np.sum(y[test] ** 2) - 2 * shrinking @ right + predicted)


@measure(
    needs="rows",
    range=(-math.inf, 1),
    invariant_to=SHAPE,
    source="Yamins et al. 2014; Schrimpf et al. 2018",
    prepare=Folded,
)
def predictivity(x: Folded, y: Folded) -> float:
    """The share of Y's variance that ridge regression from X predicts on held-out rows.

    There are five folds of whole groups. For each, the penalty is chosen among the other four.
    """
    folds, error = range(x.folds.max() + 1), 0.0
    for fold in folds:
        inner = np.sum([x.errors(y.rows, other, fold) for other in folds if other != fold], axis=0)
        error += x.errors(y.rows, fold)[inner.argmin()]
    if not (total := np.sum(y.rows**2)):
        raise Undefined("the layer to be predicted is constant")
    return float(1 - error / total)
