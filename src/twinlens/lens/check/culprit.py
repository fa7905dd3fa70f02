"""Finding the layer at which the damage begins, by putting the reference's activations back.

With those of every layer up to some point put back, the candidate's result moves towards the
reference's by the share of the divergence that arose so far. A culprit is where that share jumps.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.components import LOGITS, look_like_probabilities
from twinlens.lens.row_index import Inputs, RowIndex
from twinlens.lens.stats.devices import Array, to_host
from twinlens.lens.stats.softmax import softmax_pair
from twinlens.lens.subjects import Patch, Subject

EXAMPLES, _ROWS = 12, 300
"""The search takes up to so many examples, and stops adding them at so many rows."""
ROUNDING = 1e-5
"""A relative error that float32 arithmetic in another order can give."""
_ALL, _MOST, _LARGE_ERROR = 0.98, 2 / 3, 0.05
"""One layer must win back nearly all of the divergence; or most of it, if its error is large.
Mild rounding everywhere can leave most of a small divergence to one sensitive layer."""
_ROWS_IN_HAND = 128


class Blame(NamedTuple):
    culprit: str | None
    share: float | None = None
    """Of the divergence, that putting back the culprit wins back."""
    reason: str = ""
    """Why there is no culprit."""
    split: str = ""
    """The set of inputs on which it was found."""


def find(
    reference: Subject,
    candidate: Subject,
    sample: Inputs,
    errors: Mapping[str, float],
    result: str,
    make_room: Callable[[Collection[str]], None],
    *,
    skip_first: bool,
) -> Blame:
    """`errors` is the relative error of each layer before the `result`, in forward order. With
    `skip_first`, each example's first prediction is no part of the divergence."""
    layers, batch = list(errors), next(sample.batches(_ROWS))
    counted = _counted(batch.of_outputs, skip_first=skip_first) if result == LOGITS else None
    of_scores = result == LOGITS and {reference.outputs, candidate.outputs} == {"scores"}
    try:
        make_room([REFERENCE])
        states = reference.look(batch, layers, every_position=True)
        ours = reference.read(batch, [result])[result]
        make_room([CANDIDATE])

        @cache
        def divergence(count: int) -> float:
            """With so many of the first layers put back."""
            patch = Patch({x: states[x].values for x in layers[:count]}, every_position=True)
            theirs = candidate.read(batch, [result], patch if count else None)[result]
            return _divergence(ours, theirs, counted, of_scores=of_scores)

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


def _counted(rows: RowIndex, *, skip_first: bool) -> np.ndarray:
    kept = np.ones(len(rows), bool) if rows.scored is None else rows.scored
    return np.flatnonzero(kept & (rows.positions != 0) if skip_first else kept)


def _divergence(ours: Array, theirs: Array, rows: np.ndarray | None, *, of_scores: bool) -> float:
    """Summed over the rows: KL between class scores, or the squared error of anything else."""
    total, rows = 0.0, np.arange(ours.shape[0]) if rows is None else rows
    for start in range(0, len(rows), _ROWS_IN_HAND):
        x, y = (to_host(z[rows[start : start + _ROWS_IN_HAND]]) for z in (ours, theirs))
        if of_scores:
            x, y = (np.log(z + 1e-30) if look_like_probabilities(z) else z for z in (x, y))
        total += np.sum(
            softmax_pair(x, y).divergence if of_scores else np.square(x - y), dtype=float
        )
    return float(total)
