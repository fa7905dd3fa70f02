"""Weighing a layer by what its network does with it.

F = mean of g·gᵀ over rows, where g is the gradient at a row of the log-probability of tokens that
the network draws for itself. If the network reads X·M through M⁻¹ then F becomes M⁻¹·F·M⁻ᵀ, and
X·F^½ is only rotated. The weighted layers then go through the engine like any others.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.cka_scores import KERNELS
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.requests import sides_of
from twinlens.lens.roles.role_kind import RoleKind, Work, lack_of_predictions
from twinlens.lens.subjects import Batch, Inputs, Opened, Runnable, Side, Subject, by_subject

_BATCH_ROWS = 2048
MOST_FEATURES = 8192
"""F is a features × features matrix, and is decomposed."""


class Weighted(Subject):
    """A subject whose layers are X·F^½. `faults` says why a layer has no F."""

    def __init__(
        self, name: str, subject: Runnable, layers: Sequence[str], inputs: Inputs, seed: int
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

    @property
    def widths(self) -> dict[str, int]:
        return {layer: len(root) for layer, root in self._roots.items()}

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        found = self._subject.read(batch, components)
        return {name: (x @ self._roots[name]).astype(x.dtype) for name, x in found.items()}

    @property
    def weight_bytes(self) -> int:
        return self._subject.weight_bytes

    @property
    def releasable(self) -> bool:
        return self._subject.releasable

    def release(self) -> None:
        self._subject.release()


class FisherKind(RoleKind):
    name = "gradients"
    by_pair = False

    def lack(self, side: Side, subject: Runnable) -> str:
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
        settings = replace(work.settings, permutations=0, inspect_rows=False)
        scored = work.compare(Opened(weighted, work.inputs), list(sound.values()), settings)
        work.progress(1)
        for request, stand_in in sound.items():
            records = scored.records[stand_in]
            outcome.records[request] = [each | {"options": choice.options} for each in records]
        return outcome


GRADIENTS = FisherKind()
