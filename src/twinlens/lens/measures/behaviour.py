"""Measures of what two networks do. Each function gives terms for every row, which are averaged.

A network's prediction is its highest-scoring class; a tie goes to the first.
"""

import math
from functools import partial

import numpy as np
import scipy
from jaxtyping import Float, Int

from twinlens.errors import Undefined
from twinlens.lens.measures.registry import measure

Scores = Float[np.ndarray, "row classes"]
Labels = Int[np.ndarray, " row"]


_on_predictions = partial(measure, needs="outputs", symmetric=True, invariant_to=("scaling",))


@_on_predictions(range=(0, 1), source="Friedman et al. 2023")
def same_prediction(a: Scores, b: Scores) -> np.ndarray:
    """The share of rows on which the two networks predict the same class."""
    return np.asarray(a.argmax(axis=1) == b.argmax(axis=1))


def _agreement_terms(first: Labels, second: Labels, classes: int) -> np.ndarray:
    """Whether the two verdicts agree, then each of them one-hot."""
    options = np.arange(classes)
    return np.column_stack([first == second, first[:, None] == options, second[:, None] == options])


def _beyond_chance(means: np.ndarray) -> float:
    first, second = np.split(means[1:], 2)
    chance = first @ second
    if chance >= 1:
        raise Undefined("both networks give the same verdict on every row, as chance would too")
    return float((means[0] - chance) / (1 - chance))


@_on_predictions(range=(-1, 1), source="Cohen 1960", finish=_beyond_chance)
def kappa(a: Scores, b: Scores) -> np.ndarray:
    """Cohen's κ of the predictions: agreement beyond what the classes' frequencies would give."""
    return _agreement_terms(a.argmax(axis=1), b.argmax(axis=1), a.shape[1])


@_on_predictions(range=(-1, 1), source="Geirhos et al. 2020", finish=_beyond_chance)
def error_consistency(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """Cohen's κ of being right or wrong: do the networks fail on the same rows?

    Undefined if both are always right, or both always wrong.
    """
    return _agreement_terms(a.argmax(axis=1) == labels, b.argmax(axis=1) == labels, 2)


@measure(needs="outputs", range=(0, 1), direction="distance", symmetric=True, source="Lin 1991")
def jensen_shannon(a: Scores, b: Scores) -> np.ndarray:
    """The mean Jensen–Shannon divergence between the softmax outputs, in bits."""
    p, q = scipy.special.softmax(a, axis=1), scipy.special.softmax(b, axis=1)
    entropy = scipy.special.entr
    return np.asarray(np.sum(entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2, 1) / math.log(2))


@_on_predictions(
    range=(0, 1),
    direction="distance",
    source="Klabunde et al. 2025",
    finish=lambda means: abs(means[0] - means[1]),
)
def accuracy_gap(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """The absolute difference between the two accuracies."""
    return np.column_stack([a.argmax(axis=1) == labels, b.argmax(axis=1) == labels])
