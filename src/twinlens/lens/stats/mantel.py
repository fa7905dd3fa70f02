"""The Mantel test: do the pairs of models that are alike inside also behave alike?

Pairs that share a model are not independent, so everything here permutes or resamples whole
models (Mantel 1967). Shuffling pairs instead finds links that are not there about four times too
often.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
import scipy
from jaxtyping import Float, Int

from twinlens.errors import Undefined
from twinlens.lens.stats import ranks as ranking
from twinlens.lens.stats.jackknife import CONFIDENCE
from twinlens.support.randomness import stream

FEWEST_MODELS = 4
MOST_MODELS = 500
PERMUTATIONS = 9_999
RESAMPLES = 1_000
_VALUES_AT_ONCE = 2**21
_ROUNDING = 1e-10
TRUSTED_MODELS = 5
"""Where simulation shows that the interval covers as it should; see `docs/statistics.md`."""

Square = Float[np.ndarray, "model model"]
ByDraw = Float[np.ndarray, "pair draw"]


@dataclass(frozen=True)
class Link:
    """How well one models × models matrix predicts another.

    Attributes:
        correlation: Spearman's ρ over the pairs of models.
        p_value: Two-sided, from permuting the models.
        low, high: A 95% interval, from resampling the models. NaN if there are too few of them.
        models: How many there are.
        p_least: The least p-value that so many models allow.
        note: Anything that limits what this test can show.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> scores = np.random.default_rng(0).random((4, 4))
        >>> found = tl.link(scores, scores)  # a perfect correlation, but of only four models
        >>> round(found.correlation, 2), round(found.p_least, 3), found.note
        (1.0, 0.042, 'too few models for an interval')
    """

    correlation: float
    p_value: float
    low: float
    high: float
    models: int
    p_least: float
    note: str = ""


class Design:
    """The models, and the level of the covariate that each has; all 0 if nothing is held fixed.

    Pairs are compared only with pairs of the same two levels, and a model is only ever swapped or
    resampled with others of its own level. One design serves any number of links. `within` leaves
    out the pairs whose levels differ.
    """

    def __init__(self, levels: Int[np.ndarray, " model"], seed: int, within: bool = False) -> None:
        self.models = len(levels)
        self.first, self.second = np.nonzero(np.triu((levels[:, None] == levels) | (not within), 1))
        ends = np.sort([levels[self.first], levels[self.second]], axis=0)
        self.kinds = np.unique(ends, axis=1, return_inverse=True)[1]
        self.members = scipy.sparse.csr_array(
            (np.ones(ends.shape[1]), (self.kinds, range(ends.shape[1])))
        )

        strata = [np.flatnonzero(levels == level) for level in np.unique(levels)]
        self.possible = math.prod(math.factorial(len(members)) for members in strata)
        rng, places = stream("link", seed), np.argsort(np.concatenate(strata))
        if self.possible <= PERMUTATIONS + 1:
            orders = np.array([sum(each, ()) for each in product(*map(permutations, strata))])
        else:  # the first order is the real one, which counts as one of the permutations
            orders = np.hstack([np.tile(members, (PERMUTATIONS + 1, 1)) for members in strata])
            orders[1:] = np.hstack([rng.permuted(orders[1:, places][:, m], axis=1) for m in strata])
        self.orders = orders[:, places]
        drawn = np.hstack([rng.choice(m, (RESAMPLES, len(m))) for m in strata])
        self.copies = np.stack([np.bincount(each, minlength=self.models) for each in drawn])

    def link(self, inside: Square, outside: Square) -> Link:
        if isinstance(found := self.links([inside], outside)[0], Undefined):
            raise found
        return found

    def links(self, insides: Sequence[Square], outside: Square) -> list[Link | Undefined]:
        """Each matrix must be symmetric, and finite for the design's pairs."""
        once = np.ones((len(self.first), 1))
        xs = np.stack([self._ranks(matrix, once)[:, 0] for matrix in insides])
        y = self._ranks(outside, once)[:, 0]
        correlations = np.clip(xs @ y, -1, 1)

        ranks, as_large = np.zeros_like(outside), np.zeros(len(xs))
        ranks[self.first, self.second] = ranks[self.second, self.first] = y
        for part in self._parts(self.orders):
            null = ranks[part[:, self.first], part[:, self.second]] @ xs.T
            as_large += np.sum(np.abs(null) >= np.abs(correlations) - 1e-12, axis=0)

        resampled = []
        for part in self._parts(self.copies):
            # A model drawn twice makes a pair with itself, which is left out.
            copies = np.ascontiguousarray((part[:, self.first] * part[:, self.second]).T, float)
            behaviour = copies * self._ranks(outside, copies)
            resampled.append(
                [np.einsum("pd,pd->d", self._ranks(x, copies), behaviour) for x in insides]
            )
        which = "behavioural" if np.isnan(y).any() else "representational"
        return [
            Undefined(f"the {which} scores do not vary among comparable pairs")
            if np.isnan(correlation)
            else self._described(correlation, count / len(self.orders), draws)
            for correlation, count, draws in zip(
                correlations, as_large, np.hstack(resampled), strict=True
            )
        ]

    def _described(self, correlation: float, p_value: float, resampled: np.ndarray) -> Link:
        resampled = np.clip(resampled[~np.isnan(resampled)], -1, 1)
        notes, low, high = [], math.nan, math.nan
        too_few = self.possible <= 20
        if too_few:
            notes.append(f"only {self.possible} permutations exist, so p cannot fall below 0.05")
        if not too_few and self.models >= TRUSTED_MODELS and len(resampled) >= RESAMPLES / 2:
            low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        else:
            notes.append("too few models for an interval")
        return Link(
            float(correlation),
            float(p_value),
            float(low),
            float(high),
            self.models,
            1 / len(self.orders),
            "; ".join(notes),
        )

    def _parts(self, draws: np.ndarray) -> list[np.ndarray]:
        return np.array_split(draws, 1 + len(draws) * len(self.first) // _VALUES_AT_ONCE)

    def _ranks(self, matrix: Square, copies: ByDraw) -> ByDraw:
        """The pairs' ranks in draws that hold so many `copies` of each. One sort serves them all.

        They are centred within each kind of pair, and scaled to length 1. NaN if nothing varies.
        """
        values = matrix[self.first, self.second]
        order, places = np.argsort(values), ranking.levels(values, _ROUNDING)
        tied = copies[order]
        if places.max() + 1 < len(values):
            tied = np.add.reduceat(tied, np.flatnonzero(np.diff(places[order], prepend=-1)))
        ranks = (tied.cumsum(axis=0) - tied / 2)[places]
        ranks -= (self.members @ (copies * ranks) / np.maximum(self.members @ copies, 1))[
            self.kinds
        ]
        lengths = np.sqrt(np.einsum("pd,pd,pd->d", copies, ranks, ranks))
        return np.asarray(ranks / np.where(lengths > 1e-9, lengths, np.nan))


def holm(p_values: Float[np.ndarray, " test"]) -> Float[np.ndarray, " test"]:
    """Holm's adjustment, which holds however the tests depend on each other. NaN is no test."""
    made = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:made]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(p_values[order] * np.arange(made, 0, -1)))
    return adjusted
