"""An interval for a mean that allows for skew, as when damage is rare and large (Gaffke 2005).

The groups are reweighted at random, by a flat Dirichlet distribution, together with one further
group that stands for what the sample may have missed. Gaffke puts that at the end of the range. A
divergence has no such end, so here it is twice as bad as the worst group in the sample. The worst
of fewer than 40 groups shows less of the tail, so the factor is then 80 over their number.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from twinlens.lens.stats.jackknife import CONFIDENCE
from twinlens.support.randomness import stream

_MOST_GROUPS = 1024
"""Any more are merged, so that time and memory do not grow with them."""
_DRAWS = 2000


@cache
def _weights() -> np.ndarray:
    """Groups × draws. Exponential weights are Dirichlet's, once they are divided by their sum."""
    return stream("Gaffke's weights").standard_exponential((_MOST_GROUPS + 1, _DRAWS), np.float32)


class Concentration(NamedTuple):
    """The fewest groups that hold over half of a total, and the share that they hold."""

    groups: int
    share: float


class GroupSums:
    """A value for each row, added up by group."""

    def __init__(self, *, signed: bool = False) -> None:
        """`signed` says that a value could be negative, even if none in the sample is."""
        self._sums, self._rows = np.zeros((2, _MOST_GROUPS))
        self._signed = signed

    def add(self, values: np.ndarray, groups: np.ndarray) -> None:
        places = groups % _MOST_GROUPS
        self._sums += np.bincount(places, values, _MOST_GROUPS)
        self._rows += np.bincount(places, minlength=_MOST_GROUPS)
        self._signed = self._signed or bool((values < 0).any())

    def interval(self) -> tuple[float, float]:
        """For the mean over the rows."""
        order = np.argsort(self._sums, kind="stable")
        order = order[self._rows[order] > 0]
        scale = np.abs(self._sums).max()
        if not scale:
            return 0.0, 0.0
        sums, rows = self._sums[order] / scale, self._rows[order]
        mean = sums.sum() / rows.sum()

        extra, weights = _weights()[0], _weights()[1 : 1 + len(sums)]
        totals, counts = np.stack([sums, rows]).astype(np.float32) @ weights

        def quantile(share: float, extra_sum: float, extra_rows: float) -> float:
            means = (totals + extra * extra_sum) / (counts + extra * extra_rows)
            return float(np.quantile(means, share) * scale)

        worst, best = np.argmax(sums - mean * rows), np.argmin(sums - mean * rows)
        beyond = max(2, 80 / len(sums)) - 1  # in units of the largest sum
        least = sums[best] - beyond if self._signed else 0
        return (
            quantile((1 - CONFIDENCE) / 2, least, rows[best]),
            quantile((1 + CONFIDENCE) / 2, sums[worst] + beyond, rows[worst]),
        )

    def concentration(self) -> Concentration:
        running = np.sort(np.abs(self._sums))[::-1].cumsum()
        if not running[-1]:
            return Concentration(0, 0.0)
        last = int(np.searchsorted(running, running[-1] / 2, side="right"))
        return Concentration(last + 1, float(running[last] / running[-1]))
