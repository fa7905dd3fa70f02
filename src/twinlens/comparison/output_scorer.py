"""Scoring behaviour: running sums of each measure's terms, over the rows whose outputs count."""

from collections.abc import Sequence

import numpy as np

from twinlens.comparison.chunk import Chunk, Tally, Variant, runs
from twinlens.comparison.jobs import Job
from twinlens.errors import InputError, Undefined


class OutputScorer:
    def __init__(self, jobs: Sequence[Job], kept: range) -> None:
        self._tallies = {
            (job, bool(swapped), shuffled): Tally(
                kept if job.interval and not shuffled else range(0)
            )
            for job in jobs
            for swapped in range(len(job.orders))
            for shuffled in ([False, True] if job.floor else [False])
        }
        self._counts = Tally(kept)

    def add(self, chunk: Chunk) -> None:
        blocks = chunk.blocks[chunk.scored]
        self._counts.add(len(self._counts.kept), np.zeros(1))
        for place, run in runs(blocks, self._counts.kept):
            self._counts.add(place, np.array([run.stop - run.start], float))
        if not len(blocks):
            return

        sides = {side for job, _, _ in self._tallies for side in (job.a, job.b)}
        scores = {side: chunk.values[side][chunk.scored].astype(np.float64) for side in sides}
        for array in scores.values():
            array.flags.writeable = False
        shuffle = np.argsort(chunk.shuffle[chunk.scored])
        labels = {} if chunk.labels is None else {"labels": chunk.labels[chunk.scored]}
        for (job, swapped, shuffled), tally in self._tallies.items():
            measure = job.choice.measure
            a, b = scores[job.a], scores[job.b][shuffle] if shuffled else scores[job.b]
            options = {**job.choice.values, **(labels if measure.needs_labels else {})}
            terms = np.asarray(measure(*((b, a) if swapped else (a, b)), **options))
            if terms.shape[:1] != blocks.shape or terms.ndim > (2 if measure.finish else 1):
                raise InputError(
                    f"{measure.name} returned shape {terms.shape} for {len(blocks)} rows. "
                    "A measure on outputs returns one number for each row."
                )
            for place, run in runs(blocks, tally.kept):
                tally.add(place, np.atleast_1d(terms[run].sum(axis=0, dtype=np.float64)))

    def rows(self, job: Job, variant: Variant) -> int:
        return int(self._counts.on(variant)[0])

    def score(self, job: Job, variant: Variant, swapped: bool) -> float:
        if not (rows := self.rows(job, variant)):
            raise Undefined("no row has outputs that count")
        means = self._tallies[job, swapped, variant == "shuffled"].on(variant) / rows
        finish = job.choice.measure.finish
        return float(finish(means) if finish else means[0])
