"""The difference between two candidates' scores, paired by input.

Both are scored on the same inputs, and an input that is hard for one is hard for the other. So the
interval of the difference is much narrower than their own two intervals suggest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from twinlens.errors import Undefined
from twinlens.lens.check import retrieval
from twinlens.lens.check.examples import terms_of
from twinlens.lens.engine.collected_kind import Collected
from twinlens.lens.engine.interval_rules import GROUPS_FOR_A_MEAN
from twinlens.lens.requests import Request
from twinlens.lens.stats import gaffke, jackknife

MEASURES = ("kl_divergence", "rms_difference", "same_prediction", retrieval.NAME, "cosine")
"""Each is the mean of one term for each row, or the root of that. The best to rank by is first."""
_ROOTS = ("rms_difference",)


class Totals(NamedTuple):
    """Of one measure, for each example that has rows."""

    examples: np.ndarray
    groups: np.ndarray
    rows: np.ndarray
    sums: np.ndarray


def totals(requests: Sequence[Request], collected: Collected) -> dict[str, Totals]:
    found = {}
    for request in requests:
        if request.choice.label in MEASURES:
            terms = pd.concat(
                pd.DataFrame({"group": rows.groups, "term": 1.0 * x[:, 0]}, rows.example_numbers)
                for rows, x in terms_of(request, collected)
            ).groupby(level=0)
            sums = terms["term"].sum()
            columns = sums.index, terms["group"].first(), terms.size(), sums
            found[request.choice.label] = Totals(*map(np.asarray, columns))
    return found


def interval(measure: str, ours: Totals | None, theirs: Totals | None) -> tuple[float, float]:
    """For our score minus theirs. Like that of any mean here, it allows for a difference that is
    rare and large, and takes whole groups for its independent units."""
    if ours is None or theirs is None:
        raise Undefined(f"{measure} is not a mean over the inputs")
    if not (np.array_equal(ours.examples, theirs.examples) and (ours.rows == theirs.rows).all()):
        raise Undefined("the two were not scored on the same rows")
    # Saved outputs that are identical share a group, and one candidate may show more of those.
    numbered = (np.unique(each.groups, return_inverse=True)[1] for each in (ours, theirs))
    groups = min(numbered, key=np.max)
    if groups.max() + 1 < GROUPS_FOR_A_MEAN:
        raise Undefined(f"an interval needs {GROUPS_FOR_A_MEAN} or more independent inputs")
    blocks = jackknife.assign(groups, jackknife.BLOCKS, seed=0)
    if jackknife.is_lopsided(np.bincount(blocks, ours.rows).tolist()):
        raise Undefined("a few large groups hold most of the rows")

    sums, gaps = gaffke.GroupSums(signed=True), (ours.sums - theirs.sums) / ours.rows
    sums.add(np.repeat(gaps, ours.rows), np.repeat(groups, ours.rows))
    low, high = sums.interval()
    if measure in _ROOTS and low < high:  # √a − √b = (a − b) / (√a + √b)
        both = sum(np.sqrt(each.sums.sum() / each.rows.sum()) for each in (ours, theirs))
        return float(low / both), float(high / both)
    return low, high
