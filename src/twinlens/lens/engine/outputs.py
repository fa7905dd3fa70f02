"""Scoring behaviour: the mean of a measure's terms, over the rows whose outputs count."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens.declarations import Measure, Value
from twinlens.lens.engine.kind import (
    Cell,
    Held,
    InAnyOrder,
    Pass,
    Scorer,
    Sizes,
    StreamedKind,
    Variant,
    or_nan,
)
from twinlens.lens.engine.reading import Chunk
from twinlens.lens.engine.snapshots import State, nest, part
from twinlens.lens.kind import Components
from twinlens.lens.requests import Request
from twinlens.lens.subjects import LOGITS, Outputs, Side, Subject, class_fault, predicted


class RowMeans:
    def __init__(self, measure: Measure, blocks: int) -> None:
        self._measure = measure
        self._counts = np.zeros(blocks, np.int64)
        self._sums: np.ndarray = np.empty(0)
        self._is_share = False

    def add(self, terms: Any, blocks: np.ndarray) -> None:
        terms = np.asarray(terms)
        if terms.shape[:1] != blocks.shape or (terms.ndim > 1 and not self._measure.finish):
            raise InputError(
                f"{self._measure.name} returned shape {terms.shape} for {len(blocks)} rows. "
                "Return one number for each row."
            )
        self._is_share = terms.dtype == bool and not self._measure.finish
        if not self._sums.size:
            self._sums = np.zeros((len(self._counts), *(terms.shape[1:] or [1])))
        if terms.ndim == 2 and (more := terms.shape[1] - self._sums.shape[1]):  # further classes
            self._sums = np.pad(self._sums, [(0, 0), (0, max(0, more))])
            terms = np.pad(terms, [(0, 0), (0, max(0, -more))])
        counts = np.bincount(blocks, minlength=len(self._counts))
        for block in np.flatnonzero(counts):
            self._sums[block] += terms[blocks == block].sum(axis=0, dtype=np.float64)
        self._counts += counts

    def rows(self, variant: Variant) -> int:
        return int(self._counts.sum() - (self._counts[variant] if isinstance(variant, int) else 0))

    def score(self, variant: Variant) -> float:
        if not (rows := self.rows(variant)):
            raise Undefined("no row has a prediction that counts")
        total = self._sums.sum(axis=0) - (self._sums[variant] if isinstance(variant, int) else 0)
        finish = self._measure.finish
        return Value(finish(total / rows) if finish else total[0] / rows, is_share=self._is_share)

    def state(self) -> State:
        return {"counts": self._counts, "sums": self._sums}

    def restore(self, state: State) -> None:
        self._counts, self._sums = state["counts"].copy(), state["sums"].copy()


_VALUES_AT_ONCE = 2**19  # a language model has tens of thousands of classes


class OutputKind(StreamedKind):
    name = "outputs"
    behavioural = True

    def scorer(self, work: Pass, sizes: Sizes, blocks: range, seed: int) -> Scorer:
        return OutputScorer(work.requests, sizes.blocks)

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

    def in_any_order(self, cells: Sequence[Cell], held: Held) -> InAnyOrder:
        request = cells[0][0]
        measure, a, b = request.choice.measure, held.values[request.a], held.values[request.b]
        if measure.reads == "classes":  # only those that are predicted need a column
            both = np.concatenate([predicted(a), predicted(b)])
            classes, numbers = np.unique(both, return_inverse=True)
            a, b = np.split((numbers[:, None] == np.arange(len(classes))).astype(float), 2)

        def score(x: np.ndarray, y: np.ndarray) -> float:
            means = RowMeans(measure, 1)
            means.add(measure(x, y, **request.choice.values), np.zeros(len(x), np.int64))
            return means.score("whole")

        return lambda order: [
            or_nan(score, *((b[order], a) if swapped else (a, b[order]))) for _, swapped in cells
        ]

    def corrects_bias(self, *, distance: bool) -> bool:
        """The corner of an absolute difference, as between two accuracies, is not bias."""
        return not distance


OUTPUTS = OutputKind()


class OutputScorer(Scorer):
    def __init__(self, requests: Sequence[Request], blocks: int) -> None:
        self._means = {
            (request, bool(swapped), shuffled): RowMeans(request.choice.measure, blocks)
            for request in requests
            for swapped in range(len(request.orders))
            for shuffled in ([False, True] if request.floor else [False])
        }

    def add(self, chunk: Chunk) -> None:
        scored = chunk.batch.scored
        counted = slice(None) if scored is None else scored[chunk.order]
        rows, blocks = chunk.order[counted], chunk.blocks[counted]
        others = rows[np.argsort(chunk.shuffle[counted])]
        classes = max(_classes_in(chunk, request) for request, _, _ in self._means)
        size = max(1, _VALUES_AT_ONCE // classes)
        for start in range(0, len(rows), size):
            self._add(chunk, *(each[start : start + size] for each in (rows, others, blocks)))

    def _add(self, chunk: Chunk, rows: np.ndarray, others: np.ndarray, blocks: np.ndarray) -> None:
        @cache
        def scores(side: Side, shuffled: bool, classes: int) -> np.ndarray:
            array = chunk.values[side][others if shuffled else rows]
            if array.shape[1] != classes:  # the numbers of the predicted classes
                array = array == np.arange(classes)
            array = array.astype(np.float64)
            array.flags.writeable = False
            return np.asarray(array)

        for (request, swapped, shuffled), means in self._means.items():
            measure, options = request.choice.measure, dict(request.choice.values)
            classes = _classes_in(chunk, request)
            a, b = scores(request.a, False, classes), scores(request.b, shuffled, classes)
            if measure.needs_labels:
                options["labels"] = _labels(chunk, rows, classes)
            means.add(measure(b, a, **options) if swapped else measure(a, b, **options), blocks)
        scores.cache_clear()

    def state(self) -> State:
        return nest(dict(enumerate(means.state() for means in self._means.values())))

    def restore(self, state: State) -> None:
        for number, means in enumerate(self._means.values()):
            means.restore(part(state, number))

    def rows(self, request: Request, variant: Variant) -> int:
        return self._means[request, False, False].rows(variant)

    def score(self, request: Request, variant: Variant, swapped: bool) -> float:
        return self._means[request, swapped, variant == "shuffled"].score(variant)


def _classes_in(chunk: Chunk, request: Request) -> int:
    """Where both sides give only their predictions, as many as have been met."""
    a, b = chunk.values[request.a], chunk.values[request.b]
    if (columns := max(a.shape[1], b.shape[1])) > 1 or request.choice.measure.reads == "values":
        return int(columns)
    labels = 0 if chunk.batch.labels is None else chunk.batch.labels.max()
    return int(max(a.max(), b.max(), labels, 1)) + 1


def _labels(chunk: Chunk, rows: np.ndarray, classes: int) -> np.ndarray:
    if chunk.batch.labels is None:
        raise InputError("Some batches have no labels. Give every example one.")
    labels = chunk.batch.labels[rows]
    if (wrong := (labels < 0) | (labels >= classes)).any():
        raise InputError(
            f"A label is {labels[wrong][0]}, but the outputs' classes run from 0 to {classes - 1}."
        )
    return np.asarray(labels)
