"""Measures of what two networks do. Each function gives terms for every row, which are averaged.

A network's prediction is its highest-scoring class; a tie goes to the first.
"""

import math
from functools import partial
from typing import Annotated

import numpy as np
import scipy
from jaxtyping import Float, Int

from twinlens.errors import Undefined
from twinlens.lens.declarations import Damage, Only, Shortcuts, Value
from twinlens.lens.measures.registry import measure
from twinlens.lens.stats.softmax import SoftmaxPair, softmax_pair

Scores = Float[np.ndarray, "row classes"]
Values = Float[np.ndarray, "row output"]
Labels = Int[np.ndarray, " row"]


_on_predictions = partial(
    measure, needs="outputs", symmetric=True, invariant_to=("scaling",), reads="classes"
)


@_on_predictions(range=(0, 1), source="Friedman et al. 2023")
def same_prediction(a: Scores, b: Scores) -> np.ndarray:
    """The share of rows on which the two networks predict the same class."""
    return np.asarray(a.argmax(axis=1) == b.argmax(axis=1))


def _agreement_terms(first: Labels, second: Labels, classes: int) -> np.ndarray:
    """Whether the two verdicts agree, then for each class whether each is it."""
    verdicts = np.column_stack([first, second])[:, None] == np.arange(classes)[:, None]
    return np.column_stack([first == second, verdicts.reshape(len(first), -1)])


def _beyond_chance(means: np.ndarray) -> float:
    first, second = means[1::2], means[2::2]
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


_Quantile = Annotated[
    float | None,
    Only("a number between 0 and 1", lambda q: q is None or (isinstance(q, float) and 0 < q < 1)),
]


@measure(
    needs="outputs",
    range=(0, math.inf),
    direction="distance",
    source="Kullback and Leibler 1951",
    shortcuts=Shortcuts(quantiles=True, from_softmax=lambda pair, _: pair.divergence[:, None]),
)
def kl_divergence(a: Scores, b: Scores, *, quantile: _Quantile = None) -> np.ndarray:
    """The mean KL(X ‖ Y) between the softmax outputs, in nats: what is lost by using Y for X.
    With `quantile`, that quantile of the rows' divergences.

    Undefined if Y rules out a class that X does not.
    """
    return softmax_pair(a, b).divergence


def _surprises(pair: SoftmaxPair, at_labels: np.ndarray | None) -> np.ndarray:
    assert at_labels is not None
    return np.asarray(pair.log_totals - at_labels)


def _exp(nats: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(nats))


def _ratio_of_perplexities(means: np.ndarray) -> float:
    first, second = map(float, means)
    note = f"perplexity goes from {_exp(first):.5g} to {_exp(second):.5g}"
    return Value(_exp(second - first), note)


@measure(
    needs="outputs",
    range=(0, math.inf),
    direction="distance",
    source="Jelinek et al. 1977",
    finish=_ratio_of_perplexities,
    shortcuts=Shortcuts(
        damage=Damage(lambda terms: terms[:, 1] - terms[:, 0], lambda nats, _: _exp(nats)),
        from_softmax=_surprises,
    ),
)
def perplexity_ratio(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """Y's perplexity over X's: 1 if they predict the labels equally well, and more if Y does
    worse. A language model's labels are the tokens that it is to predict."""
    rows = np.arange(len(labels))
    return _surprises(softmax_pair(a, b), np.column_stack([a[rows, labels], b[rows, labels]]))


_on_changes = partial(
    _on_predictions, range=(0, 1), direction="distance", symmetric=False, source="Dutta et al. 2024"
)


@_on_changes()
def right_to_wrong(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """The share of rows that X gets right and Y gets wrong."""
    return np.asarray((a.argmax(axis=1) == labels) & (b.argmax(axis=1) != labels))


@_on_changes()
def wrong_to_right(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """The share of rows that X gets wrong and Y gets right."""
    return np.asarray((a.argmax(axis=1) != labels) & (b.argmax(axis=1) == labels))


def _beyond_accuracy(means: np.ndarray) -> float:
    agreement, first, second, each_wrong_class = means
    chance = first * second + (1 - first) * (1 - second) * each_wrong_class
    if chance >= 1 - 1e-12:
        raise Undefined("their accuracies alone make the networks agree on every row")
    return float((agreement - chance) / (1 - chance))


@measure(
    needs="outputs",
    range=(-1, 1),
    symmetric=True,
    source="Goel et al. 2025",
    finish=_beyond_accuracy,
)
def capa(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """Agreement in probabilities beyond what the two networks' accuracies explain.

    Chance spreads each network's mistakes evenly over the wrong classes. A network that is unsure
    scores below 1 against itself.
    """
    p, q = scipy.special.softmax(a, axis=1), scipy.special.softmax(b, axis=1)
    right = np.arange(len(labels)), labels
    return np.column_stack(
        [np.sum(p * q, axis=1), p[right], q[right], np.full(len(p), 1 / (p.shape[1] - 1))]
    )


@_on_predictions(
    range=(0, 1),
    direction="distance",
    source="Klabunde et al. 2025",
    finish=lambda means: abs(means[0] - means[1]),
)
def accuracy_gap(a: Scores, b: Scores, labels: Labels) -> np.ndarray:
    """The absolute difference between the two accuracies."""
    return np.column_stack([a.argmax(axis=1) == labels, b.argmax(axis=1) == labels])


def _concordance(means: np.ndarray) -> float:
    a, b, squares, gaps = means.reshape(4, -1)
    by_chance = squares - 2 * a * b
    if (by_chance <= 1e-10 * squares).any():
        raise Undefined("an output is constant, or all but so beside its size; subtract its offset")
    return float(np.mean(1 - gaps / by_chance))


def _squared_gaps(terms: np.ndarray) -> np.ndarray:
    return np.asarray(np.split(terms, 4, axis=1)[-1].mean(axis=1))


def _concordance_at(squared_gap: float, means: np.ndarray) -> float:
    found = _squared_gaps(means[None])[0]
    return 1 - (1 - _concordance(means)) * squared_gap / found if found else 1.0


_on_values = partial(measure, needs="outputs", symmetric=True, reads="values")


@_on_values(
    range=(-1, 1),
    source="Lin 1989",
    finish=_concordance,
    shortcuts=Shortcuts(damage=Damage(_squared_gaps, _concordance_at)),
)
def concordance(a: Values, b: Values) -> np.ndarray:
    """Two regressors' agreement: one minus their mean squared gap, over that of unrelated rows.

    Unlike a correlation, it falls with an offset or a change of scale. Outputs are averaged.
    """
    return np.hstack([a, b, a**2 + b**2, (a - b) ** 2])


@_on_values(
    range=(0, math.inf),
    direction="distance",
    source="twinlens",
    finish=lambda means: math.sqrt(means[0]),
    shortcuts=Shortcuts(damage=Damage(lambda terms: terms[:, 0], lambda gap, _: math.sqrt(gap))),
)
def rms_difference(a: Values, b: Values) -> np.ndarray:
    """The root mean square of the gaps between two regressors' values, in their own units."""
    return np.asarray(np.mean((a - b) ** 2, axis=1))
