"""Scoring behaviour: running sums of each measure's terms, over the rows whose outputs count."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from twinlens.comparison.chunk import Chunk, Tally, Variant, runs
from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.snapshots import State, nest, part
from twinlens.errors import InputError, Undefined

_VALUES_AT_ONCE = 2**19  # a language model has tens of thousands of classes


class OutputScorer:
    def __init__(self, jobs: Sequence[Job], blocks: int) -> None:
        self._blocks = range(blocks)
        self._tallies = {
            (job, bool(swapped), shuffled): Tally(self._blocks)
            for job in jobs
            for swapped in range(len(job.orders))
            for shuffled in ([False, True] if job.floor else [False])
        }
        self._counts = np.zeros(blocks, np.int64)

    def add(self, chunk: Chunk) -> None:
        scored = chunk.batch.scored
        counted = slice(None) if scored is None else scored[chunk.order]
        rows, blocks = chunk.order[counted], chunk.blocks[counted]
        others = rows[np.argsort(chunk.shuffle[counted])]
        self._counts += np.bincount(blocks, minlength=len(self._counts))
        classes = max(chunk.values[job.a].shape[1] for job, _, _ in self._tallies)
        size = max(1, _VALUES_AT_ONCE // classes)
        for start in range(0, len(rows), size):
            self._add(chunk, *(each[start : start + size] for each in (rows, others, blocks)))

    def _add(self, chunk: Chunk, rows: np.ndarray, others: np.ndarray, blocks: np.ndarray) -> None:
        @cache
        def scores(side: Side, shuffled: bool) -> np.ndarray:
            array = chunk.values[side][others if shuffled else rows].astype(np.float64)
            array.flags.writeable = False
            return np.asarray(array)

        split = list(runs(blocks, self._blocks))
        for (job, swapped, shuffled), tally in self._tallies.items():
            measure, options = job.choice.measure, dict(job.choice.values)
            a, b = scores(job.a, False), scores(job.b, shuffled)
            if measure.needs_labels:
                options["labels"] = _labels(chunk, rows, classes=a.shape[1])
            terms = np.asarray(measure(*((b, a) if swapped else (a, b)), **options))
            if terms.shape[:1] != rows.shape or terms.ndim > (2 if measure.finish else 1):
                raise InputError(
                    f"{measure.name} returned shape {terms.shape} for {len(rows)} rows. "
                    "A measure on outputs returns one number for each row."
                )
            for place, run in split:
                tally.add(place, np.atleast_1d(terms[run].sum(axis=0, dtype=np.float64)))
        scores.cache_clear()

    def state(self) -> State:
        tallies = nest(dict(enumerate(tally.state() for tally in self._tallies.values())))
        return tallies | {"counts": self._counts}

    def restore(self, state: State) -> None:
        self._counts = state["counts"].copy()
        for number, tally in enumerate(self._tallies.values()):
            tally.restore(part(state, number))

    def rows(self, job: Job, variant: Variant) -> int:
        return int(self._counts.sum() - (self._counts[variant] if isinstance(variant, int) else 0))

    def score(self, job: Job, variant: Variant, swapped: bool) -> float:
        if not (rows := self.rows(job, variant)):
            raise Undefined("no row has outputs that count")
        means = self._tallies[job, swapped, variant == "shuffled"].on(variant) / rows
        finish = job.choice.measure.finish
        return float(finish(means) if finish else means[0])


def _labels(chunk: Chunk, rows: np.ndarray, classes: int) -> np.ndarray:
    if chunk.batch.labels is None:
        raise InputError("Some batches have no labels. Give every example one.")
    labels = chunk.batch.labels[rows]
    if (wrong := (labels < 0) | (labels >= classes)).any():
        raise InputError(
            f"A label is {labels[wrong][0]}, but the outputs' classes run from 0 to {classes - 1}."
        )
    return np.asarray(labels)
