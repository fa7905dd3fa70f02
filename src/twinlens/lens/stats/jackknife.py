"""Intervals from leaving out one block of whole groups at a time.

Tokens of one sentence are not independent, so a sentence stays in one block. Unlike a bootstrap,
this needs only each block's moments, and so works in one pass over any number of rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from jaxtyping import Int

from twinlens.support.randomness import scramble

BLOCKS = 20
FEWEST_GROUPS = 5
CONFIDENCE = 0.95


def block_count(groups: int) -> int:
    return min(BLOCKS, groups)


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
    blocks = len(left_out)
    error = math.sqrt((blocks - 1) * np.var(left_out))
    bias = (blocks - 1) * (float(np.mean(left_out)) - value) if correct_bias else 0
    quantile = scipy.special.stdtrit(blocks - 1, (1 + CONFIDENCE) / 2)
    return Interval(value - bias, float(quantile * error))
