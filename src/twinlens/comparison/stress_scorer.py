"""Disturbing two networks in the same way, and comparing what they then predict."""

from collections.abc import Mapping, Sequence

import numpy as np

from twinlens.comparison.cells import Cell
from twinlens.comparison.engine import Progress
from twinlens.comparison.jobs import Job, Side, by_subject
from twinlens.comparison.terms import POSITIONS, Terms, batches, blocks_of, partners
from twinlens.errors import Undefined
from twinlens.randomness import stream
from twinlens.subjects import LOGITS, Inputs, Living, Rows


def score(
    subjects: Mapping[str, Living],
    inputs: Inputs,
    jobs: Sequence[Job],
    seed: int,
    progress: Progress,
) -> dict[Job, list[Cell]]:
    """The jobs share one choice of measure. Each layer is run once, whatever its pairs."""
    terms = {job: Terms(Cell(job, swapped=False), inputs) for job in jobs}
    choice, seen = jobs[0].choice, 0
    push = choice.measure.prepare
    assert push is not None
    wanted = by_subject(side for job in jobs for side in (job.a, job.b))
    for number, batch in enumerate(batches(subjects, inputs, POSITIONS)):

        def shuffled(rows: np.ndarray, number: int = number) -> np.ndarray:
            draws = stream("stress", seed, number).random(len(rows))
            return np.asarray(rows[partners(np.zeros(len(rows), np.int64), draws)])

        found: dict[Side, Rows | Undefined] = {}
        for name, layers in wanted.items():
            own = subjects[name].look(batch, [*layers, LOGITS])
            for layer in layers:
                x = own[layer].values
                try:
                    if not np.isfinite(x).all():
                        raise Undefined(f"{Side(name, layer)} holds NaN or infinity")
                    pushed = push(x, shuffled(x), **choice.values_for(push))
                    predictions = subjects[name].patched(batch, layer, pushed)
                    found[Side(name, layer)] = own[LOGITS]._replace(values=predictions)
                except Undefined as reason:
                    found[Side(name, layer)] = reason
        for job, cell in terms.items():
            a, b = found[job.a], found[job.b]
            if isinstance(a, Undefined) or isinstance(b, Undefined):
                cell.fail(a if isinstance(a, Undefined) else b)
            else:
                blocks = blocks_of(a, batch, inputs, seed)
                cell.add(a.values, b.values, blocks, shuffled=False)
                if job.floor:
                    cell.add(a.values, shuffled(b.values), blocks, shuffled=True)
        progress((seen := seen + len(batch.ids)) / inputs.rows)
    return {job: [cell.finish()] for job, cell in terms.items()}
