"""Weighing a layer by what its network does with it.

F = mean of g·gᵀ over rows, where g is the gradient at a row of the log-probability of tokens that
the network draws for itself. If the network reads X·M through M⁻¹ then F becomes M⁻¹·F·M⁻ᵀ, and
X·F^½ is only rotated. The weighted layers then go through the engine like any others.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.backends.base import Component, Edit, ModelBatch, ModelInfo, release
from twinlens.lens.components import Side, by_subject
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.cka_scores import KERNELS
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.requests import sides_of
from twinlens.lens.roles.role_kind import RoleKind, Work, lack_of_predictions
from twinlens.lens.row_index import Inputs
from twinlens.lens.subjects import Opened, Subject

_BATCH_ROWS = 2048
MOST_FEATURES = 8192
"""F is a features × features matrix, and is decomposed."""


class Weighted:
    """A backend whose layers are another subject's X·F^½. `faults` says why a layer has no F."""

    def __init__(
        self, name: str, subject: Subject, layers: Sequence[str], inputs: Inputs, seed: int
    ) -> None:
        self._subject = subject
        self._roots: dict[str, np.ndarray] = {}
        self.faults: dict[str, str] = {}
        sums = {layer: np.zeros((subject.widths[layer],) * 2) for layer in layers}
        for batch in inputs.batches(_BATCH_ROWS):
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
        self.info = ModelInfo(
            components={layer: Component(len(root)) for layer, root in self._roots.items()},
            weight_bytes=subject.info.weight_bytes,
            releasable=subject.info.releasable,
        )

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        found = self._subject.read(batch.inputs, record or self._roots)
        return {name: (x @ self._roots[name]).astype(x.dtype) for name, x in found.items()}

    def release(self) -> None:
        release(self._subject.backend)


class FisherKind(RoleKind):
    name = "gradients"
    pools_positions = True
    by_pair = False

    def lack(self, side: Side, subject: Subject) -> str:
        if lack := lack_of_predictions(side, subject):
            return lack
        if subject.widths[side.component] > MOST_FEATURES:
            return f"{side} has more than the limit of {MOST_FEATURES:,} features; pool it"
        return ""

    def score(self, work: Work) -> Outcome:
        """F is not estimated again for an interval."""
        wanted, weighted = by_subject(sides_of(work.requests)), {}
        for name, layers in wanted.items():
            work.budget.keep_only(work.subjects, [name])
            subject = work.subjects[name]
            weighted[name] = Weighted(name, subject, layers, work.inputs, work.settings.seed)
            work.progress(0.6 * len(weighted) / len(wanted))

        choice = work.requests[0].choice
        measure = replace(choice.measure, kind=KERNELS)
        plain = Choice(measure, choice.values_for(measure.function))
        outcome, sound = Outcome(), {}
        for request in work.requests:
            faults = [weighted[name].faults.get(layer) for name, layer in (request.b, request.a)]
            if any(faults):
                outcome.leave_empty(request, next(filter(None, faults)))
            else:
                sound[request] = replace(request, choice=plain)
        subjects = {name: Subject.of(each) for name, each in weighted.items()}
        opened = Opened(subjects, work.inputs, by=work.by)
        settings = replace(work.settings, permutations=0, inspect_rows=False)
        scored = work.compare(opened, list(sound.values()), settings)
        work.progress(1)
        for request, stand_in in sound.items():
            records = scored.records[stand_in]
            outcome.records[request] = [each | {"options": choice.options} for each in records]
        outcome.breakdown = [each | {"options": choice.options} for each in scored.breakdown]
        return outcome


GRADIENTS = FisherKind()
