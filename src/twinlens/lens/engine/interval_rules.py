"""A score's interval, or why it has none. One that is known to cover too seldom is not given.

The limits here are where simulation shows that intervals cover; see `docs/calibration.md`.
"""

import math
from collections.abc import Sequence

from twinlens.errors import Undefined
from twinlens.lens.requests import Request
from twinlens.lens.stats import jackknife

GROUPS_FOR_A_MEAN = 40


def require_groups(request: Request, groups: int, width: int) -> None:
    """What can be known before the work."""
    if reason := request.choice.measure.shortcuts.no_interval:
        raise Undefined(reason)
    if groups < (fewest := request.kind.groups_for_an_interval(width)):
        raise Undefined(f"it would be too narrow on fewer than {fewest:,} groups")


def interval(
    request: Request,
    value: float,
    floor: float,
    left_out: Sequence[float],
    sizes: Sequence[int],
    groups: int,
    *,
    is_share: bool,
    ends: tuple[float, float] | None,
    skewed_ends: tuple[float, float] | None,
) -> tuple[float, float]:
    """`left_out` is the score without each block, and `sizes` are the blocks' rows. A quantile
    has `ends` of its own, and a mean that may be skewed has `skewed_ends`."""
    measure, kind = request.choice.measure, request.kind
    if jackknife.is_lopsided(sizes):
        raise Undefined("a few large groups hold most of the rows")
    if ends:
        if groups < GROUPS_FOR_A_MEAN or not math.isfinite(ends[1] - ends[0]):
            raise Undefined("there are too few inputs to bound this quantile")
        return ends
    similarity, (least, most) = measure.direction == "similarity", measure.range
    correct_bias = kind.corrects_bias(distance=not similarity)
    found = jackknife.interval(value, left_out, correct_bias=correct_bias)
    low, high = (min(max(found.centre + sign * found.half_width, least), most) for sign in (-1, 1))

    if is_share:
        exact = jackknife.near_the_ends(value, left_out, groups, sum(sizes)) or (low, high)
        return min(low, exact[0]), max(high, exact[1])
    if kind.averages_rows or kind.runs_models:
        if groups < GROUPS_FOR_A_MEAN:
            raise Undefined(f"it would be too narrow on fewer than {GROUPS_FOR_A_MEAN} groups")
        if skewed_ends and skewed_ends[0] < skewed_ends[1]:
            if not measure.finish:
                return skewed_ends
            # A ratio's denominator varies too, which only the jackknife sees.
            return min(low, skewed_ends[0]), max(high, skewed_ends[1])
        if max(left_out) - min(left_out) <= 1e-12:
            raise Undefined("every group gives the same score")
        skewed = similarity or not measure.finish  # as a gap between two accuracies is not
        if skewed and min(value - least, most - value) < 2 * found.half_width:
            raise Undefined("the score is too near the end of its range")
    elif kind.samples_rows:
        if similarity and value > 0.99:
            raise Undefined("the score is too near the end of its range")
    elif not measure.shortcuts.unbiased:
        if abs(found.centre - value) > max(found.half_width, 1e-9):
            raise Undefined("on so few inputs, the score's bias is larger than its error")
        # Shuffling breaks up the groups, so unrelated layers lie some way beyond their floor.
        near_floor = 1e-9 * abs(value) < abs(value - floor) < 4 * found.half_width
        lowest = floor if similarity and floor > 0 else 0
        if not kind.covers_at_chance and (near_floor or low <= lowest):
            raise Undefined("the score is too near 0 or its shuffled baseline")
    return low, high
