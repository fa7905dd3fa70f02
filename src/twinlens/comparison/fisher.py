"""Weighing a layer by what its network does with it.

F = mean of g·gᵀ over rows, where g is the gradient at a row of the log-probability of tokens that
the network draws for itself. If the network reads X·M through M⁻¹ then F becomes M⁻¹·F·M⁻ᵀ, and
X·F^½ is only rotated. The weighted layers then go through the engine like any others.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from twinlens.comparison import engine
from twinlens.comparison.budget import BATCH_ROWS
from twinlens.comparison.cells import Cell
from twinlens.comparison.jobs import Job, Side, by_subject
from twinlens.errors import Undefined
from twinlens.measures.choice import Choice
from twinlens.subjects import Batch, Inputs, Living, Subject


class Weighted(Subject):
    """A subject whose layers are X·F^½. `faults` says why a layer has no F."""

    def __init__(
        self, name: str, subject: Living, layers: Sequence[str], inputs: Inputs, seed: int
    ) -> None:
        self._subject = subject
        self._roots: dict[str, np.ndarray] = {}
        self.faults: dict[str, str] = {}
        sums = {layer: np.zeros((subject.widths[layer],) * 2) for layer in layers}
        for batch in inputs.batches(BATCH_ROWS // 4):
            for layer, slopes in subject.gradients(batch, list(sums), seed).items():
                if isinstance(slopes, Undefined):
                    self.faults[layer] = str(slopes)
                    del sums[layer]
                else:
                    slopes = slopes.astype(np.float64)
                    sums[layer] += slopes.T @ slopes
        for layer, total in sums.items():
            if not np.isfinite(total).all():
                self.faults[layer] = f"the gradient at {Side(name, layer)} is NaN or infinite"
            elif not total.any():
                self.faults[layer] = (
                    f"no gradient reaches {Side(name, layer)}, or pooling cancels it"
                )
            else:
                values, vectors = np.linalg.eigh(total / inputs.rows)
                self._roots[layer] = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T

    @property
    def widths(self) -> dict[str, int]:
        return {layer: len(root) for layer, root in self._roots.items()}

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        found = self._subject.read(batch, components)
        return {layer: found[layer] @ self._roots[layer] for layer in components}

    @property
    def weight_bytes(self) -> int:
        return self._subject.weight_bytes

    def release(self) -> None:
        self._subject.release()


def score(
    subjects: Mapping[str, Living],
    inputs: Inputs,
    jobs: Sequence[Job],
    memory: int | None,
    seed: int,
    progress: engine.Progress,
) -> dict[Job, list[dict[str, Any]]]:
    """The jobs share one choice of measure. F is not estimated again for an interval."""
    wanted, weighted = by_subject(side for job in jobs for side in (job.a, job.b)), {}
    for name, layers in wanted.items():
        weighted[name] = Weighted(name, subjects[name], layers, inputs, seed)
        if len(wanted) > 2:
            subjects[name].release()
        progress(0.6 * len(weighted) / len(wanted))

    records: dict[Job, list[dict[str, Any]]] = {}
    for job in jobs:
        for side in (job.a, job.b):
            if fault := weighted[side.subject].faults.get(side.component):
                records[job] = Cell.empty(job, fault)
    choice = jobs[0].choice
    measure = replace(choice.measure, needs="moments")
    plain = Choice(measure, choice.values_for(measure.function))
    sound = [job for job in jobs if job not in records]
    table = engine.run(
        weighted,
        inputs,
        [replace(job, choice=plain) for job in sound],
        memory=memory,
        seed=seed,
        inspect_rows=False,
        progress=lambda share: progress(0.6 + 0.4 * share),
    ).table
    rows: Any = iter(table.assign(options=choice.options).to_dict("records"))
    return records | {job: [next(rows) for _ in job.orders] for job in sound}
