"""Running the jobs: read each batch from every subject, feed the scorers, fill in the cells."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from twinlens.comparison import cautions
from twinlens.comparison.budget import Budget, Pass
from twinlens.comparison.cells import COLUMNS, Cell
from twinlens.comparison.chunk import Chunk, Variant
from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.moment_scorer import MomentScorer
from twinlens.comparison.output_scorer import OutputScorer
from twinlens.comparison.reading import Reader
from twinlens.comparison.row_scorer import RowScorer
from twinlens.errors import Undefined
from twinlens.measures.views import is_wide
from twinlens.stats import jackknife
from twinlens.subject import Inputs, Subject

SAMPLE = 4000
"""Measures on rows take a sample when there are more rows than this."""


class Scorer(Protocol):
    def add(self, chunk: Chunk) -> None: ...
    def rows(self, job: Job, variant: Variant) -> int: ...
    def score(self, job: Job, variant: Variant, swapped: bool) -> float: ...


@dataclass(frozen=True)
class Outcome:
    table: pd.DataFrame
    cautions: list[cautions.Caution]


def run(
    subjects: Mapping[str, Subject],
    inputs: Inputs,
    jobs: Sequence[Job],
    *,
    memory: int,
    seed: int = 0,
    sample: int = SAMPLE,
    inspect_rows: bool = True,
) -> Outcome:
    """Score every job. Without `inspect_rows`, nothing looks for outlying or repeated rows."""
    widths = {
        Side(name, component): width
        for name, subject in subjects.items()
        for component, width in subject.widths.items()
    }
    cells = {job: [Cell(job, bool(order)) for order in range(len(job.orders))] for job in jobs}
    for job in jobs:
        if reason := _obstacle(job, widths):
            for cell in cells[job]:
                cell.reasons["whole"] = reason

    possible = [job for job in jobs if not cells[job][0].reasons]
    moment_sides = {side for job in possible if job.needs == "moments" for side in (job.a, job.b)}
    wide = any(is_wide(widths[side], inputs.rows) for side in moment_sides)
    budget = Budget(widths, inputs.rows, jackknife.block_count(inputs.groups), sample, memory, wide)
    reader = Reader(subjects, inputs, budget.blocks, seed, inspect_rows)
    for work in budget.passes(possible):
        for first in range(0, budget.blocks, work.blocks):
            kept = range(first, min(first + work.blocks, budget.blocks))
            if inputs.groups < jackknife.FEWEST_GROUPS or not any(j.interval for j in work.jobs):
                kept = range(0)
            if kept or first == 0:
                _score_pass(work, kept, budget, reader, cells)

    records = [
        cell.record(
            all_rows=inputs.rows,
            groups=inputs.groups,
            width=max(widths.get(job.a, 1), widths.get(job.b, 1)),
        )
        for job in jobs
        for cell in cells[job]
    ]
    table = pd.DataFrame(records).reindex(columns=COLUMNS)
    return Outcome(table, list(_cautions(possible, reader, inputs, sample)))


def _obstacle(job: Job, widths: Mapping[Side, int]) -> str:
    """Why a behavioural measure cannot apply to this pair, if that is so."""
    if job.needs != "outputs":
        return ""
    for side in (job.a, job.b):
        if side not in widths:
            return f"{side.subject} has no outputs; give it a component named 'logits'"
        if widths[side] < 2:
            return f"{side} has one column; give a score for each class, such as (0, logit)"
    if widths[job.a] != widths[job.b]:
        return f"the outputs have different classes: {widths[job.a]:,} and {widths[job.b]:,}"
    return ""


def _score_pass(
    work: Pass, kept: range, budget: Budget, reader: Reader, cells: Mapping[Job, list[Cell]]
) -> None:
    scorers = _scorers(work, kept, budget, reader.seed)
    sides = list(dict.fromkeys(side for job in work.jobs for side in (job.a, job.b)))
    for chunk in reader.chunks(sides, work.batch_rows, whole=budget.hold_all_rows):
        for scorer in scorers.values():
            scorer.add(chunk)

    variants: list[Variant] = ["whole", "shuffled"] if kept.start == 0 else []
    for variant in (*variants, *kept):
        for job in work.jobs:
            if variant == "whole" or (job.floor if variant == "shuffled" else job.interval):
                _fill(cells[job], scorers[job.needs], variant, reader.fault(job.a, job.b))


def _scorers(work: Pass, kept: range, budget: Budget, seed: int) -> dict[str, Scorer]:
    jobs: dict[str, list[Job]] = defaultdict(list)
    for job in work.jobs:
        jobs[job.needs].append(job)
    scorers: dict[str, Scorer] = {
        "moments": MomentScorer(jobs["moments"], budget.widths, budget.rows, kept),
        "rows": RowScorer(jobs["rows"], budget.sample, seed, work.spare_bytes),
        "outputs": OutputScorer(jobs["outputs"], kept),
    }
    return {needs: scorer for needs, scorer in scorers.items() if jobs[needs]}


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
        if job.needs == "rows" and inputs.rows > sample:
            yield cautions.Caution(
                "sample",
                name := job.choice.measure.name,
                f"{name} was computed on a random sample of {sample:,} of the {inputs.rows:,} "
                "rows, because its cost grows with their square. Raise sample to use more.",
            )
