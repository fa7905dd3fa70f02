"""Marking the scores that were taken on the mean of a feature map, so that a summary can say so."""

from collections.abc import Mapping

from twinlens.lens.components import Side
from twinlens.lens.engine.scores import AVERAGED_MAP, Outcome
from twinlens.lens.inputs.rows import RowRule
from twinlens.lens.subjects import Subject


def mark_averaged_maps(outcome: Outcome, subjects: Mapping[str, Subject]) -> None:
    marks = {
        request: request.kind.pools_positions
        and any(_is_averaged_map(side, subjects[side.subject]) for side in (request.a, request.b))
        for request in outcome.records
    }
    if any(marks.values()):
        for request, records in outcome.records.items():
            for record in records:
                record[AVERAGED_MAP] = marks[request]


def _is_averaged_map(side: Side, subject: Subject) -> bool:
    """A feature map has positions that are not a text's tokens."""
    rule = getattr(subject, "rule", None)  # only a model that is run has one
    component = subject.info.components.get(side.component)
    if not isinstance(rule, RowRule) or rule.pool != "mean" or component is None:
        return False
    return any(size > 1 for size in component.positions) and not component.per_token
