"""Whether two models differ by no more than float32 arithmetic in another order would."""

from collections.abc import Callable

import numpy as np

from twinlens.lens.check.examples import terms_of
from twinlens.lens.components import Side
from twinlens.lens.engine.scores import Outcome

ROW_ERROR = 1e-4
"""How far rounding may move one row, as a share of its length."""
ROW_DIVERGENCE = 1e-7
"""The KL divergence that it may cause in one prediction."""


def _divergences_are_small(terms: np.ndarray) -> np.ndarray:
    return np.asarray(terms[:, 0] <= ROW_DIVERGENCE)


def _errors_are_small(terms: np.ndarray) -> np.ndarray:
    return np.asarray(terms[:, 0] <= ROW_ERROR**2 * terms[:, 1])


def _gaps_are_small(terms: np.ndarray) -> np.ndarray:
    """Against the values' usual size, since one of them may be near 0."""
    _, _, squares, gaps = np.split(terms, 4, axis=1)
    return np.asarray(gaps <= ROW_ERROR**2 * squares.mean(axis=0) / 2)


_TESTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "kl_divergence": _divergences_are_small,
    "relative_error": _errors_are_small,
    "concordance": _gaps_are_small,
}


def agree_to_rounding(a: Side, b: Side, outcome: Outcome) -> bool:
    """On every row of two components, as shown by a measure that every check takes of them."""
    for request, (record, *_) in outcome.records.items():
        is_small = _TESTS.get(request.choice.label)
        if is_small and (request.a, request.b) == (a, b) and not np.isnan(record["value"]):
            return all(is_small(terms).all() for _, terms in terms_of(request, outcome.collected))
    return False
