"""The link: do the pairs of models that are alike inside also behave alike?

Pairs that share a model are not independent, so everything here permutes or resamples whole
models (Mantel 1967). Shuffling pairs instead finds links that are not there about four times too
often.
"""

import math
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
import scipy
from jaxtyping import Float, Int

from twinlens.errors import Undefined
from twinlens.randomness import stream
from twinlens.stats.jackknife import CONFIDENCE

FEWEST_MODELS = 4
MOST_MODELS = 500
PERMUTATIONS = 9_999
RESAMPLES = 1_000
_VALUES_AT_ONCE = 2**21

Square = Float[np.ndarray, "model model"]


@dataclass(frozen=True)
class Link:
    """How well one models × models matrix predicts another."""

    correlation: float
    """Spearman's ρ over the pairs of models."""
    p_value: float
    """Two-sided, from permuting the models."""
    low: float
    high: float
    """A 95% interval, from resampling the models. NaN if there are too few of them."""
    models: int
    p_least: float
    """The least p-value that so many models allow."""
    note: str = ""
    """Anything that limits what this link can show."""


class Design:
    """The models, and the level of the covariate that each has; all 0 if nothing is held fixed.

    Pairs are compared only with pairs of the same two levels, and a model is only ever swapped or
    resampled with others of its own level. One design serves any number of links.
    """

    def __init__(self, levels: Int[np.ndarray, " model"], seed: int) -> None:
        self.models = len(levels)
        self.first, self.second = np.triu_indices(self.models, k=1)
        ends = np.sort([levels[self.first], levels[self.second]], axis=0)
        kinds = np.unique(ends, axis=1, return_inverse=True)[1]
        self.kinds = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]

        strata = [np.flatnonzero(levels == level) for level in np.unique(levels)]
        self.possible = math.prod(math.factorial(len(members)) for members in strata)
        rng, places = stream("link", seed), np.argsort(np.concatenate(strata))
        if self.possible <= PERMUTATIONS + 1:
            orders = np.array([sum(each, ()) for each in product(*map(permutations, strata))])
        else:  # the first order is the real one, which counts as one of the permutations
            orders = np.hstack([np.tile(members, (PERMUTATIONS + 1, 1)) for members in strata])
            orders[1:] = np.hstack([rng.permuted(orders[1:, places][:, m], axis=1) for m in strata])
        self.orders = orders[:, places]
        self.resamples = np.hstack([rng.choice(m, (RESAMPLES, len(m))) for m in strata])[:, places]

    def link(self, inside: Square, outside: Square) -> Link:
        """Both matrices must be symmetric, and finite off the diagonal."""
        x, y = (
            self._ranks(matrix, np.arange(self.models)[None])[0] for matrix in (inside, outside)
        )
        if np.isnan(x).any() or np.isnan(y).any():
            which = "representational" if np.isnan(x).any() else "behavioural"
            raise Undefined(f"the {which} scores do not vary among comparable pairs")
        correlation = float(np.clip(x @ y, -1, 1))

        ranks = np.zeros_like(inside)
        ranks[self.first, self.second] = ranks[self.second, self.first] = x
        null = np.concatenate([self._pairs(ranks, part) @ y for part in self._parts(self.orders)])
        p_value = float(np.mean(np.abs(null) >= abs(correlation) - 1e-12))

        resampled = np.concatenate(
            [
                np.sum(self._ranks(inside, part) * self._ranks(outside, part), axis=1)
                for part in self._parts(self.resamples)
            ]
        )
        resampled = np.clip(resampled[~np.isnan(resampled)], -1, 1)
        notes, low, high = [], math.nan, math.nan
        too_few = self.possible <= 20
        if too_few:
            notes.append(f"only {self.possible} permutations exist, so p cannot fall below 0.05")
        if not too_few and len(resampled) >= RESAMPLES / 2:
            low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        else:
            notes.append("too few models for an interval")
        return Link(
            correlation,
            p_value,
            float(low),
            float(high),
            self.models,
            1 / len(self.orders),
            "; ".join(notes),
        )

    def _parts(self, draws: np.ndarray) -> list[np.ndarray]:
        return np.array_split(draws, 1 + len(draws) * len(self.first) // _VALUES_AT_ONCE)

    def _pairs(self, matrix: Square, draws: np.ndarray) -> Float[np.ndarray, "draw pair"]:
        return np.asarray(matrix[draws[:, self.first], draws[:, self.second]])

    def _ranks(self, matrix: Square, draws: np.ndarray) -> Float[np.ndarray, "draw pair"]:
        """Each draw's ranks, centred within each kind of pair and scaled to length 1.

        A model drawn twice makes a pair with itself, which is left out. NaN if nothing varies.
        """
        real = draws[:, self.first] != draws[:, self.second]
        ranks = scipy.stats.rankdata(np.where(real, self._pairs(matrix, draws), np.inf), axis=1)
        ranks *= real
        for kind in self.kinds:
            count = np.maximum(real[:, kind].sum(axis=1, keepdims=True), 1)
            ranks[:, kind] -= ranks[:, kind].sum(axis=1, keepdims=True) / count
        ranks *= real
        lengths = np.linalg.norm(ranks, axis=1, keepdims=True)
        return np.asarray(ranks / np.where(lengths > 1e-9, lengths, np.nan))


def holm(p_values: Float[np.ndarray, " test"]) -> Float[np.ndarray, " test"]:
    """Holm's adjustment, which holds however the tests depend on each other. NaN is no test."""
    made = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:made]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * np.arange(made, 0, -1)))
    return adjusted
