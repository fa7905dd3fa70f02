"""Scoring attention weights, a batch at a time."""

from collections.abc import Iterable

import numpy as np

from twinlens.lens.components import Side
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.measure_kind import Components, pair_names
from twinlens.lens.requests import sides_of
from twinlens.lens.roles.role_kind import RoleKind, Work, outcome_of, running_scores, shuffle_within
from twinlens.lens.subjects import Subject
from twinlens.support.randomness import stream

PLACEHOLDER = "attention"
"""The component of a subject that has none. It still gets a row of the table, to say so."""


class AttentionKind(RoleKind):
    name = "attention"

    def pair_up(
        self, a: Subject, b: Subject, wanted: Components, *, itself: bool
    ) -> Iterable[tuple[str, str]]:
        ours, theirs = (each.attention_layers or [PLACEHOLDER] for each in (a, b))
        if PLACEHOLDER in (*ours, *theirs):
            return [(ours[0], theirs[0])]
        if not isinstance(wanted, str) and not set(ours) & set(wanted):
            wanted = "matching"  # the list is of layers, for the other measures
        return pair_names(ours, theirs, wanted, itself=itself)

    def lack(self, side: Side, subject: Subject) -> str:
        if not subject.position_fault and side.component not in subject.attention_layers:
            return f"{side.subject} shows no attention weights with examples on the first axis"
        return subject.position_fault

    def score(self, work: Work) -> Outcome:
        scores, seen = running_scores(work), 0
        rng = stream("shuffled attention", work.settings.seed)
        for batch in work.batches(work.inputs, positions=512):
            found = work.look(batch, sides_of(work.requests))
            draws = rng.random(max(len(rows.values) for rows in found.values()))
            for (a, b), score in scores.items():
                x, y = found[a], found[b]
                if not x.lines_up_with(y) or x.values.shape[2] != y.values.shape[2]:
                    score.fail(f"{a} and {b} do not attend over the same positions")
                    continue
                index = work.index_of(x, batch)
                score.add(x.values, y.values, index, shuffled=False)
                if score.request.floor:  # that position of another example has as much to look at
                    others = shuffle_within(y.positions, draws)
                    moved = others != np.arange(len(others))
                    score.add(x.values[moved], y.values[others[moved]], index[moved], shuffled=True)
            seen += len(batch.ids)
            work.progress(seen / work.inputs.rows)
        return outcome_of(work, scores.values())


ATTENTION = AttentionKind()
