"""Running the jobs: read each batch from every subject, feed the scorers, fill in the cells."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from twinlens.comparison import cautions, disagreements
from twinlens.comparison.budget import Budget, Pass
from twinlens.comparison.cells import COLUMNS, Cell
from twinlens.comparison.chunk import Chunk, Variant
from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.moment_scorer import MomentScorer
from twinlens.comparison.output_scorer import OutputScorer
from twinlens.comparison.reading import Reader
from twinlens.comparison.row_scorer import RowScorer
from twinlens.comparison.snapshots import Snapshot, Stateful
from twinlens.errors import Undefined
from twinlens.measures.cka import cka
from twinlens.measures.views import is_wide
from twinlens.stats import jackknife
from twinlens.subjects import LOGITS, Inputs, Subject, class_fault

SAMPLE = 4000
"""Measures on rows take a sample when there are more rows than this."""
_SINGLE_FROM_WIDTH = 384


class Scorer(Stateful, Protocol):
    def add(self, chunk: Chunk) -> None: ...
    def rows(self, job: Job, variant: Variant) -> int: ...
    def score(self, job: Job, variant: Variant, swapped: bool) -> float: ...


@dataclass(frozen=True)
class Outcome:
    table: pd.DataFrame
    cautions: list[cautions.Caution]
    disagreements: pd.DataFrame


Cells = Mapping[Job, list[Cell]]
Progress = Callable[[float], None]


def run(
    subjects: Mapping[str, Subject],
    inputs: Inputs,
    jobs: Sequence[Job],
    *,
    memory: int | None,
    seed: int = 0,
    sample: int = SAMPLE,
    inspect_rows: bool = True,
    progress: Progress = lambda share: None,
    scratch: Path | None = None,
) -> Outcome:
    """Score every job. Without `inspect_rows`, nothing looks at single rows or examples.

    Given a `scratch` folder, a long pass over inputs that come in order is saved there as it goes,
    and the same call carries on from it. Only the disagreements found before then are lost.
    """
    widths = {
        Side(name, component): width
        for name, subject in subjects.items()
        for component, width in subject.widths.items()
    }
    cells = {job: Cell.of(job) for job in jobs}
    for job in jobs:
        if job.needs == "outputs" and (reason := _obstacle(job, subjects)):
            for cell in cells[job]:
                cell.reasons["whole"] = reason

    possible = [job for job in jobs if not cells[job][0].reasons]
    moment_sides = {side for job in possible if job.needs == "moments" for side in (job.a, job.b)}
    wide = any(is_wide(widths[side], inputs.rows) for side in moment_sides)
    weights = {name: subject.weight_bytes for name, subject in subjects.items()}
    blocks = jackknife.block_count(inputs.groups)
    budget = Budget(widths, weights, inputs.rows, blocks, sample, memory, wide, inputs.can_skip)
    reader = Reader(subjects, inputs, blocks, seed, inspect_rows, whole=wide)

    passes = budget.passes(possible)
    reader.single = _bear_rounding(passes, budget)
    examples: list[dict[str, Any]] = []
    for number, work in enumerate(passes):
        for name in subjects.keys() - {side.subject for side in _sides(work.jobs)}:
            subjects[name].release()
        outputs = [(job.a, job.b) for job in work.jobs if job.needs == "outputs" and inspect_rows]
        found = disagreements.Disagreements(outputs)
        saved = scratch and scratch / f"{_digest(work)}.safetensors"
        for share in _score(work, budget, reader, cells, found, saved):
            progress((number + share) / len(passes))
        examples += found.records(subjects, inputs)

    records = [
        cell.record(
            all_rows=inputs.rows,
            groups=inputs.groups,
            width=max(widths.get(job.a, 1), widths.get(job.b, 1)),
        )
        for job in jobs
        for cell in cells[job]
    ]
    return Outcome(
        pd.DataFrame(records).reindex(columns=COLUMNS),
        list(_cautions(possible, reader, inputs, sample)),
        pd.DataFrame(examples, columns=disagreements.COLUMNS),
    )


def _obstacle(job: Job, subjects: Mapping[str, Subject]) -> str:
    """Why a behavioural measure cannot apply to this pair, if that is so."""
    a, b = subjects[job.a.subject], subjects[job.b.subject]
    for side, subject in ((job.a, a), (job.b, b)):
        if LOGITS not in subject.widths:
            return f"{side.subject} has no outputs, which would be a component named 'logits'"
        if subject.widths[LOGITS] < 2:
            return f"{side} has one column; give a score for each class, such as (0, logit)"
    return class_fault(a, b)


def _bear_rounding(passes: Sequence[Pass], budget: Budget) -> set[Side]:
    """Large layers that only `cka` reads. It inverts nothing, so float32 products, added up in
    float64, move it by a few millionths at most and take half the time. Subtracting one pass's
    sums from another's could lose more."""
    jobs = [(job, work) for work in passes for job in work.jobs if job.needs == "moments"]
    delicate = [
        job
        for job, work in jobs
        if job.choice.measure is not cka or (job.interval and work.blocks < budget.blocks)
    ]
    sides = set(_sides(job for job, _ in jobs)) - set(_sides(delicate))
    large = {side for side in sides if budget.widths[side] >= _SINGLE_FROM_WIDTH}
    return set() if budget.hold_all_rows else large


def _digest(work: Pass) -> str:
    jobs = [(job.a, job.b, job.choice.label, job.interval, job.floor) for job in work.jobs]
    return hashlib.sha256(repr((jobs, work.blocks)).encode()).hexdigest()[:16]


def _sides(jobs: Iterable[Job]) -> list[Side]:
    return list(dict.fromkeys(side for job in jobs for side in (job.a, job.b)))


def _score(
    work: Pass,
    budget: Budget,
    reader: Reader,
    cells: Cells,
    found: disagreements.Disagreements,
    saved: Path | None,
) -> Iterator[float]:
    """Fill in these jobs' cells, yielding the share of that which is done.

    If the moments of every block fit, one pass does it. If not, the first pass makes the totals,
    and later ones make a few blocks' shares each, to be subtracted from them.
    """
    jobs: dict[str, list[Job]] = defaultdict(list)
    for job in work.jobs:
        jobs[job.needs].append(job)
    blocks = range(budget.blocks if reader.inputs.groups >= jackknife.FEWEST_GROUPS else 0)
    later = [job for job in jobs["moments"] if job.interval and work.blocks < len(blocks)]
    moments = MomentScorer(
        jobs["moments"], budget.widths, budget.rows, range(0) if later else blocks
    )
    scorers: dict[str, Scorer] = {
        "moments": moments,
        "rows": RowScorer(jobs["rows"], budget.sample, reader.seed, work.spare_bytes),
        "outputs": OutputScorer(jobs["outputs"], budget.blocks),
    }

    def fill(some: Sequence[Job], variants: Iterable[Variant]) -> None:
        for variant, job in product(variants, some):
            if variant == "whole" or (job.floor if variant == "shuffled" else job.interval):
                _fill(cells[job], scorers[job.needs], variant, reader.fault(job.a, job.b))

    snapshot = Snapshot(saved, {"reader": reader} | scorers)
    first_share, seen, done = 0.6 if later else 0.95, 0, snapshot.restore()
    for number, chunk in enumerate(
        reader.chunks(_sides(work.jobs), work.batch_rows, skip=done), done
    ):
        found.add(chunk)
        for needs in filter(jobs.get, scorers):
            scorers[needs].add(chunk)
        seen += len(chunk.order)
        chunk.shifted.clear()
        # Never after the last batch, which a restored pass needs for the layers' frames.
        if chunk.batch.ids.max() + 1 < reader.inputs.rows:
            snapshot.save_if_due(number + 1)
        yield first_share * seen / reader.inputs.rows
    fill(work.jobs, ["whole", "shuffled"])
    fill([job for job in work.jobs if not later or job.needs != "moments"], blocks)

    for first in blocks[:: work.blocks] if later else ():
        moments.restart(kept := blocks[first : first + work.blocks])
        for chunk in reader.chunks(_sides(later), work.batch_rows, only=kept):
            moments.add(chunk)
            chunk.shifted.clear()
        fill(later, kept)
        yield first_share + 0.95 * (1 - first_share) * kept.stop / len(blocks)
    yield 1


def _fill(cells: Iterable[Cell], scorer: Scorer, variant: Variant, fault: str) -> None:
    for cell in cells:
        if "whole" in cell.reasons:
            continue
        measure, rows = cell.job.choice.measure, scorer.rows(cell.job, variant)
        cell.rows = cell.rows or rows
        try:
            if fault:
                raise Undefined(fault)
            value = measure.settle(scorer.score(cell.job, variant, cell.swapped))
            cell.scores[variant] = value * (cell.rows / rows) ** measure.grows
        except (Undefined, np.linalg.LinAlgError) as reason:
            cell.reasons[variant] = str(reason)


def _cautions(
    jobs: Sequence[Job], reader: Reader, inputs: Inputs, sample: int
) -> Iterator[cautions.Caution]:
    intervals = any(job.interval for job in jobs)
    for watch in reader.watches.values():
        yield from cautions.about_layer(watch, inputs.groups, intervals=intervals)
    yield from cautions.about_twins(jobs, reader.contents())
    for job in jobs:
        for side in reader.probabilities & {job.a, job.b}:
            if "scaling" not in job.choice.measure.invariant_to:
                yield cautions.Caution(
                    "probabilities",
                    side.subject,
                    f"The outputs of {side.subject} look like probabilities, but "
                    f"{job.choice.label} expects scores before the softmax. Give their logarithms.",
                )
        if job.needs == "rows" and inputs.rows > sample:
            yield cautions.Caution(
                "sample",
                name := job.choice.measure.name,
                f"{name} was computed on a random sample of {sample:,} of the {inputs.rows:,} "
                "rows, because its cost grows with their square. Raise sample to use more.",
            )
