"""Disturbing two networks in the same way, and comparing what they then predict."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.components import LOGITS, Outputs, Side, by_subject
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.requests import sides_of
from twinlens.lens.roles.role_kind import RoleKind, Work, outcome_of, running_scores, shuffle_within
from twinlens.lens.row_index import Batch, Rows
from twinlens.lens.subjects import Subject, class_fault, patched_predictions
from twinlens.support.randomness import stream


class StressKind(RoleKind):
    name = "stress"

    def obstacle(self, a: Side, b: Side, subjects: Mapping[str, Subject], reads: Outputs) -> str:
        own = super().obstacle(a, b, subjects, reads)
        return own or class_fault(subjects[a.subject], subjects[b.subject])

    def score(self, work: Work) -> Outcome:
        """Each layer is run once, whatever its pairs."""
        scores, seen = running_scores(work), 0
        for number, batch in enumerate(work.batches(work.inputs)):
            shuffle = partial(_shuffled, seed=work.settings.seed, batch=number)
            found = dict(_stressed(work, batch, shuffle))
            for (first, second), score in scores.items():
                a, b = found[first], found[second]
                if isinstance(a, Undefined) or isinstance(b, Undefined):
                    score.fail(a if isinstance(a, Undefined) else b)
                    continue
                index = work.index_of(a, batch)
                score.add(a.values, b.values, index, shuffled=False)
                if score.request.floor:
                    score.add(a.values, shuffle(b.values), index, shuffled=True)
            seen += len(batch.ids)
            work.progress(seen / work.inputs.rows)
        return outcome_of(work, scores.values())


STRESS = StressKind()


def _shuffled(rows: np.ndarray, seed: int, batch: int) -> np.ndarray:
    draws = stream("stress", seed, batch).random(len(rows))
    return np.asarray(rows[shuffle_within(np.zeros(len(rows), np.int64), draws)])


def _stressed(
    work: Work, batch: Batch, shuffle: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[Side, Rows | Undefined]]:
    """The predictions with each layer pushed in turn, or why there are none."""
    choice = work.requests[0].choice
    push = choice.measure.prepare
    assert push is not None
    for name, layers in by_subject(sides_of(work.requests)).items():
        own = work.subjects[name].look(batch, [*layers, LOGITS])
        for layer in layers:
            side, x = Side(name, layer), own[layer].values
            try:
                if not np.isfinite(x).all():
                    raise Undefined(f"{side} holds NaN or infinity")
                pushed = push(x, shuffle(x), **choice.values_for(push))
                predictions = patched_predictions(work.subjects[name], batch, layer, pushed)
                yield side, own[LOGITS]._replace(values=predictions)
            except Undefined as reason:
                yield side, reason
