"""Finding the layer at which the damage begins, by putting the reference's activations back.

With those of every layer up to some point put back, the candidate's result moves towards the
reference's by the share of the divergence that arose so far. A culprit is where that share jumps.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.measures.behaviour import kl_divergence
from twinlens.lens.subjects import LOGITS, Batch, Inputs, Runnable, look_like_probabilities

EXAMPLES, _ROWS = 12, 300
"""The search takes up to so many examples, and stops adding them at so many rows."""
ROUNDING = 1e-5
"""A relative error that float32 arithmetic in another order can give."""
_ALL, _MOST, _LARGE_ERROR = 0.98, 2 / 3, 0.05
"""One layer must win back nearly all of the divergence; or most of it, if its error is large.
Mild rounding everywhere can leave most of a small divergence to one sensitive layer."""
_VALUES_AT_ONCE, _ROWS_IN_HAND = 2**17, 128


class Blame(NamedTuple):
    culprit: str | None
    share: float | None = None
    """Of the divergence, that putting back the culprit wins back."""
    reason: str = ""
    """Why there is no culprit."""
    split: str = ""
    """The set of inputs on which it was found."""


def find(
    reference: Runnable,
    candidate: Runnable,
    sample: Inputs,
    errors: Mapping[str, float],
    result: str,
    *,
    skip_first: bool,
) -> Blame:
    """`errors` is the relative error of each layer before the `result`, in forward order. With
    `skip_first`, each example's first prediction is no part of the divergence."""
    layers = list(errors)
    try:
        examples = [
            (one, reference.states(one, layers), reference.read_with(one, result, {}))
            for one in _first_examples(reference, sample)
        ]

        @cache
        def divergence(count: int) -> float:
            """With so many of the first layers put back."""
            total = 0.0
            for one, states, ours in examples:
                theirs = candidate.read_with(one, result, {x: states[x] for x in layers[:count]})
                scores = result == LOGITS and {reference.outputs, candidate.outputs} == {"scores"}
                total += _divergence(ours, theirs, int(skip_first), of_scores=scores)
            return total

        if not 1e-14 < divergence(0) < np.inf:
            return Blame(None, reason="the examples that were searched show no difference")
        before, after = 0, len(layers) + 1  # after the last layer comes the head
        while after - before > 1:
            middle = (before + after) // 2
            halved = divergence(middle) <= divergence(0) / 2
            before, after = (before, middle) if halved else (middle, after)
        left = divergence(after) if after <= len(layers) else 0
    except Undefined as reason:
        return Blame(None, reason=str(reason))

    share = (min(divergence(before), divergence(0)) - left) / divergence(0)
    so_far = errors[layers[before - 1]] if before else 0
    if after > len(layers):
        name, stands_out = result, so_far <= ROUNDING
    else:
        name, error = layers[before], errors[layers[before]]
        alone = share >= _ALL and error >= max(2 * so_far, ROUNDING)
        stands_out = alone or (share >= _MOST and error >= _LARGE_ERROR)
    if stands_out:
        return Blame(name, share)
    if share >= _MOST and name in errors:
        return Blame(
            None, reason=f"{name} accounts for {share:.0%}, but its error does not stand out"
        )
    return Blame(None, reason="no one layer accounts for most of the divergence")


def _first_examples(reference: Runnable, sample: Inputs) -> Iterator[Batch]:
    rows = count = 0
    for batch in sample.batches(_ROWS):
        for one in reference.singly(batch):
            yield one
            rows, count = rows + len(one.of_outputs), count + 1
            if rows >= _ROWS or count >= EXAMPLES:
                return


def _divergence(ours: np.ndarray, theirs: np.ndarray, first_row: int, *, of_scores: bool) -> float:
    """Summed over the rows: KL between class scores, or the squared error of anything else."""
    total, step = 0.0, max(1, _VALUES_AT_ONCE // ours.shape[1])
    for start in range(first_row, ours.shape[0], _ROWS_IN_HAND):
        x, y = ours[start : start + _ROWS_IN_HAND], theirs[start : start + _ROWS_IN_HAND]
        if of_scores:
            x, y = (np.log(z + 1e-30) if look_like_probabilities(z) else z for z in (x, y))
        for first in range(0, len(x), step):
            a, b = (z[first : first + step].astype(np.float64) for z in (x, y))
            total += np.sum(kl_divergence(a, b) if of_scores else np.square(a - b))
    return float(total)
