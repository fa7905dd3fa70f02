"""Is the best of many scores more than chance? By permuting groups (Westfall and Young 1993)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from twinlens.errors import Undefined
from twinlens.lens.stats.jackknife import CONFIDENCE
from twinlens.support.randomness import scramble, stream

FEWEST_GROUPS = 5
MOST_PERMUTATIONS = 100_000
_RATIOS = (1.25, 2, 4, math.inf)
"""Of the largest group in a stratum to the smallest. The first with enough orders is used."""
_ENOUGH_ORDERS, _SAMPLED_GROUPS = 1000, 40
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Design:
    """Some rows, in groups that can take each other's places.

    Only groups of one size can. So those of like size form a stratum, in which each is cut to the
    size of the smallest. The observed score is taken on the same rows, so the test stays exact.
    """

    rows: Int[np.ndarray, " row"]
    """Their places among those that were offered, group by group."""
    strata: list[tuple[int, int]]
    """How many groups each has, and of what size."""

    @property
    def groups(self) -> Int[np.ndarray, " row"]:
        sizes = np.repeat(*np.transpose(self.strata)[::-1])
        return np.repeat(np.arange(len(sizes)), sizes)

    def orders(self, count: int, seed: int) -> Iterator[Int[np.ndarray, " row"]]:
        """The real order, and then so many others."""
        rng, rows = stream("permutations", seed), np.arange(len(self.rows))
        parts = np.split(rows, np.cumsum([groups * size for groups, size in self.strata])[:-1])
        strata = [part.reshape(shape) for part, shape in zip(parts, self.strata, strict=True)]
        yield rows
        for _ in range(count):
            yield np.concatenate([rng.permutation(stratum).ravel() for stratum in strata])


def design(groups: Int[np.ndarray, " row"], most_rows: int, seed: int) -> Design:
    order = np.argsort(groups, kind="stable")
    numbers, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    if len(numbers) < FEWEST_GROUPS:
        raise Undefined(f"fewer than {FEWEST_GROUPS} groups")
    if len(groups) > most_rows:  # a random sample of the groups, which a few long ones do not fill
        sizes = np.minimum(sizes, max(1, most_rows // min(len(numbers), _SAMPLED_GROUPS)))
    drawn = np.argsort(scramble(numbers, "permuted groups", seed))
    chosen = np.sort(drawn[: max(FEWEST_GROUPS, np.sum(sizes[drawn].cumsum() <= most_rows))])
    chosen = chosen[np.argsort(sizes[chosen], kind="stable")]

    for ratio in _RATIOS:
        strata = _strata(chosen, sizes, ratio)
        if sum(math.lgamma(len(own) + 1) for own in strata) >= math.log(_ENOUGH_ORDERS):
            break
    rows = [np.add.outer(starts[own], np.arange(sizes[own[0]])).ravel() for own in strata]
    return Design(order[np.concatenate(rows)], [(len(own), sizes[own[0]]) for own in strata])


def _strata(by_size: np.ndarray, sizes: np.ndarray, ratio: float) -> list[list[int]]:
    """Runs of groups within this ratio of their smallest. One that is alone joins those below it,
    or if there are none is left out."""
    runs: list[list[int]] = []
    for group in by_size.tolist():
        if not runs or sizes[group] > ratio * sizes[runs[-1][0]]:
            runs.append([])
        runs[-1].append(group)
    strata: list[list[int]] = []
    for run in runs:
        if len(run) > 1:
            strata.append(run)
        elif strata:
            strata[-1] += run
    return strata


@dataclass(frozen=True)
class Verdicts:
    p_value: Float[np.ndarray, " score"]
    p_adjusted: Float[np.ndarray, " score"]
    calibrated: Float[np.ndarray, " score"]


def judge(scores: Float[np.ndarray, "order score"], best: float) -> Verdicts:
    """The first row is observed, and higher is more alike. `best` is the highest possible.

    The calibrated score is how far it is from the level that the maximum reaches by chance, at 0,
    to the best, at 1. It is above 0 only if the adjusted p-value is at most 0.05.
    """
    observed, maxima = scores[0], scores.max(axis=1)
    reached = observed - _ROUNDING * np.abs(observed) - 1e-12
    p_value, p_adjusted = (np.mean(null >= reached, axis=0) for null in (scores, maxima[:, None]))
    allowed = int((1 - CONFIDENCE) * len(maxima) + 1e-9)
    level = np.sort(maxima)[-1 - allowed]
    calibrated = np.full(len(observed), np.nan)
    if allowed and np.isfinite(best) and best - level > _ROUNDING:
        calibrated = np.where(reached > level, (observed - level) / (best - level), 0)
    return Verdicts(p_value, p_adjusted, calibrated)
