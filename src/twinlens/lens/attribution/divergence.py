"""How far two models' results lie apart, and the gradient that turns a change into that."""

from typing import NamedTuple

import numpy as np
import scipy

from twinlens.lens.components import look_like_probabilities
from twinlens.lens.stats.softmax import softmax_pair

_ROWS_AT_ONCE = 32


class Divergence(NamedTuple):
    """KL between scores for classes, or else the squared distance."""

    of_scores: bool

    def of_rows(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if self._is_kl(a):
            return softmax_pair(a, b).divergence
        return np.asarray(np.square(b - a, dtype=np.float64).sum(axis=1))

    def slope(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A vector s for each row, and ⟨s, b − a⟩, which to second order is its divergence.

        For KL, s is (q − p) / 2, where p and q are the probabilities of a and of b.
        """
        slopes, totals, is_kl = np.empty_like(a), np.empty(len(a)), self._is_kl(a)
        for start in range(0, len(a), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            gaps = difference(a[rows], b[rows])
            if is_kl:
                p, q = (scipy.special.softmax(x[rows], axis=1) for x in (a, b))
                slopes[rows] = (q - p) / 2
            else:
                slopes[rows] = gaps
            totals[rows] = inner(slopes[rows], gaps)
        return slopes, totals

    def _is_kl(self, a: np.ndarray) -> bool:
        return self.of_scores and len(a) > 0 and not look_like_probabilities(a[:_ROWS_AT_ONCE])


def difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """b − a, with 0 for a class that is ruled out."""
    with np.errstate(invalid="ignore"):
        gaps = np.asarray(b - a)
    return gaps if np.isfinite(gaps.sum()) else np.nan_to_num(gaps, posinf=0, neginf=0)


def inner(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of each row with its like."""
    return np.asarray(np.einsum("ij,ij->i", x, y), np.float64)
