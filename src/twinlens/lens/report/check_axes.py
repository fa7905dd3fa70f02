"""The least range of an axis of scores, so that a trifling difference does not fill a chart."""

from collections.abc import Iterable

import numpy as np

from twinlens.lens.check.rounding import ROW_DIVERGENCE, ROW_ERROR

_EXACT_AND_ROUNDED = {
    "relative_error": (0, ROW_ERROR),
    "kl_divergence": (0, ROW_DIVERGENCE),
    "cosine": (1, 1 - ROW_ERROR**2 / 2),
    "concordance": (1, 1 - ROW_ERROR**2),
}
"""By measure, the score of an exact copy, and that of one which differs by rounding alone."""
_SMALL_CHANGE = {"relative_error": 0.1, "kl_divergence": 0.01, "cosine": 0.99, "concordance": 0.99}
"""Scores that a good quantisation stays within."""
_TIMES_ROUNDING = 20


def is_rounding(measure: str, score: float) -> bool:
    if measure not in _EXACT_AND_ROUNDED:
        return False
    exact, rounded = _EXACT_AND_ROUNDED[measure]
    return bool(abs(score - exact) <= abs(rounded - exact))


def axis_range(measure: str, scores: Iterable[float], *, close_up: bool) -> list[float]:
    """The ends of an axis that holds these scores and that of an exact copy. Even `close_up`,
    rounding takes only a sliver of it."""
    ends = [score for score in scores if np.isfinite(score)]
    if measure in _EXACT_AND_ROUNDED:
        exact, rounded = _EXACT_AND_ROUNDED[measure]
        beyond_rounding = exact + _TIMES_ROUNDING * (rounded - exact)
        ends += [exact, beyond_rounding if close_up else _SMALL_CHANGE[measure]]
    elif measure == "rms_difference":
        ends.append(0)
    return [float(min(ends, default=0)), float(max(ends, default=1))]
