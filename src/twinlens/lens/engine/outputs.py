"""Scoring behaviour: the mean of a measure's terms, over the rows whose outputs count."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twinlens.lens.components import LOGITS, Outputs, Side
from twinlens.lens.engine.activations import CHUNK_ROWS, Activations, Predictions
from twinlens.lens.engine.budget import Progress
from twinlens.lens.engine.collected_kind import (
    Cell,
    Collected,
    CollectedKind,
    InAnyOrder,
    Scores,
    or_nan,
)
from twinlens.lens.engine.means import RowMeans, Terms, terms_in_order
from twinlens.lens.engine.reducing import as_read_by, needs_scores
from twinlens.lens.measure_kind import Components
from twinlens.lens.requests import Request
from twinlens.lens.row_index import RowIndex
from twinlens.lens.subjects import Subject, class_fault
from twinlens.support.randomness import stream


class OutputKind(CollectedKind):
    name = "outputs"
    behavioural = averages_rows = True

    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        outputs = collected.outputs
        for number, (request, own) in enumerate(scores.items()):
            for score in own:
                cell = (request, int(score.swapped))
                RowMeans(request, self.terms(cell, outputs)).fill(score)
                if request.floor and not score.failed:
                    on = self.testable(request, outputs)
                    rng = stream("shuffled rows", collected.settings.seed)
                    order = rng.permutation(len(on.rows))
                    shuffled = RowMeans(request, terms_in_order(cell, on, order))
                    score.fill("shuffled", len(order), partial(shuffled.score, "shuffled"))
            progress((number + 1) / len(scores))

    def terms(self, cell: Cell, outputs: Predictions) -> Terms:
        if not needs_scores(request := cell[0]):
            return terms_in_order(cell, self.testable(request, outputs))
        chunks = _rows_for(request, outputs.rows).chunks(CHUNK_ROWS)
        return ((chunk, outputs.readers[cell](chunk.ids)) for chunk in chunks)

    def testable(self, request: Request, outputs: Predictions) -> Activations:
        """What can be scored in another order: all the predictions, or the sample of the scores."""

        def scores(side: Side, ids: np.ndarray) -> np.ndarray:
            x = outputs.sample.readers[side](ids)
            return as_read_by(request, x, probabilities=side in outputs.probabilities)

        if needs_scores(request):
            sample = outputs.sample
            readers = {side: partial(scores, side) for side in sample.readers}
            return replace(sample, rows=_rows_for(request, sample.rows), readers=readers)
        # A built-in measure needs a column only for the classes that occur.
        sides, classes = (request.a, request.b), outputs.classes
        rows = _rows_for(request, outputs.rows)
        if not request.choice.measure.built_in:
            given = (outputs.sample.widths[side] for side in sides)
            classes = np.arange(max(2, *given, classes.max(initial=0) + 1))
        elif request.choice.measure.needs_labels and rows.labels is not None:
            rows = replace(rows, labels=np.searchsorted(classes, rows.labels))

        def one_hot(side: Side, ids: np.ndarray) -> np.ndarray:
            return np.asarray(outputs.readers[side](ids) == classes)

        readers = {side: partial(one_hot, side) for side in sides}
        return Activations(rows, readers, dict.fromkeys(sides, max(1, len(classes))))

    def in_any_order(self, cells: Sequence[Cell], tested: Activations, room: int) -> InAnyOrder:
        return lambda order: [
            or_nan(RowMeans(cell[0], terms_in_order(cell, tested, order)).score, "whole")
            for cell in cells
        ]

    def pair_up(
        self, a: Subject, b: Subject, wanted: Components, *, itself: bool
    ) -> Iterable[tuple[str, str]]:
        return [] if itself else [(LOGITS, LOGITS)]

    def obstacle(self, a: Side, b: Side, subjects: Mapping[str, Subject], reads: Outputs) -> str:
        for side in (a, b):
            subject = subjects[side.subject]
            if LOGITS not in subject.widths:
                return f"{side.subject} has no outputs, which would be a component named 'logits'"
            if subject.outputs not in ("scores", reads):
                return f"{side.subject} gives {subject.outputs}, and this measure needs {reads}"
            if subject.outputs == "scores" and subject.widths[LOGITS] < 2 and reads != "values":
                return (
                    f"{side} has one column; give a score for each class, such as (0, logit), or "
                    "say that its outputs are classes or values"
                )
        return class_fault(subjects[a.subject], subjects[b.subject])

    def corrects_bias(self, *, distance: bool) -> bool:
        """The corner of an absolute difference, as between two accuracies, is not bias."""
        return not distance


OUTPUTS = OutputKind()


def _rows_for(request: Request, rows: RowIndex) -> RowIndex:
    return rows.labelled() if request.choice.measure.needs_labels else rows
