"""Intervals from leaving out one block of whole groups at a time.

Tokens of one sentence are not independent, so a sentence stays in one block. Unlike a bootstrap,
this needs only each block's sums, and so costs little more than the score itself.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy
from jaxtyping import Int

from twinlens.lens.row_index import RowIndex
from twinlens.support.randomness import scramble

BLOCKS = 20
CONFIDENCE = 0.95
_ENOUGH_EXCEPTIONS = 10


def block_count(groups: int) -> int:
    return min(BLOCKS, groups)


def with_blocks(rows: RowIndex, seed: int) -> RowIndex:
    """The groups are first numbered afresh, if some have no rows."""
    if len(rows) and rows.group_count <= rows.groups.max():
        rows = replace(rows, groups=np.unique(rows.groups, return_inverse=True)[1])
    count, blocks = block_count(rows.group_count), np.empty(len(rows), np.uint8)
    for start in range(0, len(rows), 2**16):
        blocks[start : start + 2**16] = assign(rows.groups[start : start + 2**16], count, seed)
    return replace(rows, blocks=blocks)


def assign(groups: Int[np.ndarray, " row"], blocks: int, seed: int) -> Int[np.ndarray, " row"]:
    """Deal the groups out to the blocks, each round starting at a random one.

    The blocks get equal numbers of groups, and inputs that repeat in a cycle do not line up.
    """
    start = scramble(groups // blocks, "blocks", seed) % np.uint64(blocks)
    return np.asarray((groups + start.astype(np.int64)) % blocks)


@dataclass(frozen=True)
class Interval:
    centre: float
    half_width: float


def interval(value: float, left_out: Sequence[float], *, correct_bias: bool = True) -> Interval:
    """Student's interval around the bias-corrected estimate, so `value` itself may lie outside."""
    blocks, mean = len(left_out), math.fsum(left_out) / len(left_out)
    error = math.sqrt((blocks - 1) / blocks * math.fsum((x - mean) ** 2 for x in left_out))
    bias = (blocks - 1) * (mean - value) if correct_bias else 0
    return Interval(value - bias, _student(blocks - 1) * error)


@cache
def _student(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, (1 + CONFIDENCE) / 2))


def near_the_ends(
    share: float, left_out: Sequence[float], groups: int, rows: int
) -> tuple[float, float] | None:
    """For a share that rests on few exceptions, or none, where Student's interval is too short.

    It is Clopper and Pearson's, for as many independent rows as would give the jackknife's error
    (Korn and Graubard 1998). With no exception to show that, it is one row for each group.
    """
    variance = (len(left_out) - 1) * float(np.var(left_out))
    effective = share * (1 - share) / variance if variance > 1e-24 else min(groups, rows)
    too_even = variance <= 1e-24 or effective > 4 * rows  # sorted rows were dealt out evenly
    effective = min(effective, rows)
    hits, misses = share * effective, (1 - share) * effective
    if min(hits, misses) >= _ENOUGH_EXCEPTIONS and not too_even:
        return None
    return binomial_interval(share, effective)


def binomial_interval(share: float, trials: float) -> tuple[float, float]:
    """Clopper and Pearson's, for a share of so many independent trials."""
    hits, misses = share * trials, (1 - share) * trials
    tail = (1 - CONFIDENCE) / 2
    low = scipy.special.betaincinv(hits, misses + 1, tail) if hits > 0 else 0
    high = scipy.special.betaincinv(hits + 1, misses, 1 - tail) if misses > 0 else 1
    return float(low), float(high)


def is_lopsided(sizes: Sequence[int]) -> bool:
    """Whether blocks of these sizes count as fewer than half as many equal ones (Kish 1965)."""
    return 2 * sum(sizes) ** 2 < len(sizes) * sum(size**2 for size in sizes)


def of_a_quantile(values: np.ndarray, blocks: np.ndarray, quantile: float) -> tuple[float, float]:
    """As in Woodruff (1952): the quantiles at the ends of an interval for the share below it.

    The share's error is the jackknife's, or that of independent rows if that is more. An end is
    infinite if too few rows lie beyond it to place it.
    """
    below, sizes = values <= np.quantile(values, quantile), np.bincount(blocks)
    left_out = (below.sum() - np.bincount(blocks, below)) / np.maximum(1, len(values) - sizes)
    variance = (len(sizes) - 1) * float(np.var(left_out))
    rows = min(len(values), quantile * (1 - quantile) / max(variance, 1e-24))
    rows *= (scipy.special.ndtri((1 + CONFIDENCE) / 2) / _student(max(1, len(sizes) - 1))) ** 2
    tails = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
    count = max(1, round(rows))

    def at_most(hits: int) -> float:
        return float(scipy.special.bdtr(hits, count, quantile))

    # The binomial's quantiles. scipy.stats has them too, but takes most of a second to import.
    low, high = (bisect_left(range(count), tail, key=at_most) / count for tail in tails)
    return (
        float(np.quantile(values, low, method="lower")) if low > 0 else -math.inf,
        float(np.quantile(values, high, method="higher")) if high < 1 else math.inf,
    )
