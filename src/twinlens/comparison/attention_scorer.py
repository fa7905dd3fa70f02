"""Scoring attention weights, a batch at a time."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinlens.comparison.cells import Cell
from twinlens.comparison.engine import Progress
from twinlens.comparison.jobs import Job, Side, by_subject
from twinlens.comparison.terms import Terms, batches, blocks_of, partners
from twinlens.randomness import stream
from twinlens.subjects import Inputs, Living


def score(
    subjects: Mapping[str, Living],
    inputs: Inputs,
    jobs: Sequence[Job],
    seed: int,
    progress: Progress,
) -> dict[Job, list[Cell]]:
    terms = {job: [Terms(cell, inputs) for cell in Cell.of(job)] for job in jobs}
    wanted, seen = by_subject(side for job in jobs for side in (job.a, job.b)), 0
    rng = stream("shuffled attention", seed)
    for batch in batches(subjects, inputs, positions=512):
        found = {
            Side(name, layer): rows
            for name, layers in wanted.items()
            for layer, rows in subjects[name].look(batch, layers).items()
        }
        draws = rng.random(max(len(rows.values) for rows in found.values()))
        for job in jobs:
            for (a, b), own in zip(job.orders, terms[job], strict=True):
                x, y = found[a], found[b]
                if not x.lines_up_with(y) or x.values.shape[2] != y.values.shape[2]:
                    own.fail(f"{a} and {b} do not attend over the same positions")
                    continue
                blocks = blocks_of(x, batch, inputs, seed)
                own.add(x.values, y.values, blocks, shuffled=False)
                if job.floor:  # the same position of another example has as much to look at
                    others = partners(y.positions, draws)
                    moved = others != np.arange(len(others))
                    own.add(x.values[moved], y.values[others[moved]], blocks[moved], shuffled=True)
        progress((seen := seen + len(batch.ids)) / inputs.rows)
    return {job: [each.finish() for each in own] for job, own in terms.items()}
