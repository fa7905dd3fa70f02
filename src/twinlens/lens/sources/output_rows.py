"""Arithmetic on the rows of a model's outputs."""

import numpy as np
import scipy

from twinlens.errors import Undefined
from twinlens.lens.components import look_like_probabilities


def no_and_yes(scores: np.ndarray) -> np.ndarray:
    """A row for each label of each example. Its softmax is the sigmoid of the label's score."""
    return np.column_stack([np.zeros_like(scores.ravel()), scores.ravel()])


def slope_of_drawn(scores: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The gradient of log p(c) at each row's scores, for a class c drawn from p."""
    if len(scores) and look_like_probabilities(scores):
        raise Undefined("its outputs are probabilities; return the scores before softmax")
    p = scipy.special.softmax(scores, axis=1)
    totals = p.cumsum(axis=1, dtype=np.float64)
    drawn = np.count_nonzero(totals < chances[:, None] * totals[:, -1:], axis=1)
    p[np.arange(len(p)), drawn] -= 1
    return np.asarray(-p)
