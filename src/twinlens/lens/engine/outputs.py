"""Scoring behaviour: the mean of a measure's terms, over the rows whose outputs count."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Measure, Value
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
from twinlens.lens.engine.reducing import VALUES_AT_ONCE, as_read_by, needs_scores, terms_of
from twinlens.lens.engine.scores import Variant
from twinlens.lens.measure_kind import Components
from twinlens.lens.requests import Request
from twinlens.lens.stats import jackknife
from twinlens.lens.subjects import LOGITS, Outputs, Side, Subject, class_fault
from twinlens.support.randomness import stream


class RowMeans:
    """A measure's terms, added up by block."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._counts = np.zeros(jackknife.BLOCKS, np.int64)
        self._sums: dict[int, np.ndarray] = {}
        self._is_share = False

    def add(self, terms: np.ndarray, blocks: np.ndarray) -> None:
        self._is_share = terms.dtype == bool and not self._measure.finish
        counts = np.bincount(blocks, minlength=len(self._counts))
        for block in np.flatnonzero(counts).tolist():
            own = np.atleast_1d(terms[blocks == block].sum(axis=0, dtype=np.float64))
            self._sums[block] = self._sums.get(block, 0) + own
        self._counts += counts

    def rows(self, variant: Variant) -> int:
        return int(self._counts.sum() - (self._counts[variant] if isinstance(variant, int) else 0))

    def score(self, variant: Variant) -> float:
        if not (rows := self.rows(variant)):
            raise Undefined("no row has a prediction that counts")
        means = np.sum([x for block, x in sorted(self._sums.items()) if block != variant], 0) / rows
        finish = self._measure.finish
        return Value(finish(means) if finish else means[0], is_share=self._is_share)


class OutputKind(CollectedKind):
    name = "outputs"
    behavioural = True

    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        outputs = collected.outputs
        for number, (request, own) in enumerate(scores.items()):
            for score in own:
                cell = (request, int(score.swapped))
                real = _real_means(cell, outputs)
                variants: list[Variant] = ["whole", *score.blocks]
                for variant in variants:
                    score.fill(variant, real.rows(variant), partial(real.score, variant))
                if request.floor and not score.failed:
                    on = self.testable(request, outputs)
                    order = stream("shuffled rows", collected.settings.seed).permutation(
                        len(on.rows)
                    )
                    shuffled = _reordered_means(cell, on, order)
                    score.fill("shuffled", len(order), partial(shuffled.score, "shuffled"))
            progress((number + 1) / len(scores))

    def testable(self, request: Request, outputs: Predictions) -> Activations:
        """What can be scored in another order: all the predictions, or the sample of the scores."""

        def scores(side: Side, ids: np.ndarray) -> np.ndarray:
            x = outputs.sample.readers[side](ids)
            return as_read_by(request, x, probabilities=side in outputs.probabilities)

        if needs_scores(request):
            sample = outputs.sample
            return replace(sample, readers={side: partial(scores, side) for side in sample.readers})
        # A built-in measure needs a column only for the classes that occur.
        sides, classes, rows = (request.a, request.b), outputs.classes, outputs.rows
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
            or_nan(_reordered_means(cell, tested, order).score, "whole") for cell in cells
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


def _real_means(cell: Cell, outputs: Predictions) -> RowMeans:
    request = cell[0]
    if not needs_scores(request):
        return _reordered_means(cell, OUTPUTS.testable(request, outputs), None)
    means = RowMeans(request.choice.measure)
    for chunk in outputs.rows.chunks(CHUNK_ROWS):
        means.add(outputs.readers[cell](chunk.ids), chunk.blocks)
    return means


def _reordered_means(cell: Cell, outputs: Activations, order: np.ndarray | None) -> RowMeans:
    request, swapped = cell
    means, classes, done = RowMeans(request.choice.measure), outputs.widths[request.a], 0
    for chunk in outputs.rows.chunks(max(1, VALUES_AT_ONCE // classes)):
        partners = chunk.ids if order is None else outputs.rows.ids[order[done : done + len(chunk)]]
        a, b = outputs.readers[request.a](chunk.ids), outputs.readers[request.b](partners)
        means.add(terms_of(request, swapped, a, b, chunk.labels), chunk.blocks)
        done += len(chunk)
    return means
