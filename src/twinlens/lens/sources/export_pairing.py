"""Giving an ONNX file's inner values the names of another model's layers, and confirming them.

The graph's structure and names decide the pairs, so that a broken export is still paired after the
break. Shapes and values can only take a pair away.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinlens.errors import listing
from twinlens.lens.backends.base import Backend
from twinlens.lens.backends.infer import Trial, gap
from twinlens.lens.backends.onnx import OnnxBackend
from twinlens.lens.components import EMBEDDING, LAST_STATE, LOGITS
from twinlens.lens.inputs.models import Model

_ROUNDING, _UNLIKE = 1e-3, 0.05
"""Distances between rows, as a share of their length."""


class _Tried(NamedTuple):
    model: Model
    trial: Trial | None


class ExportPairing:
    """With `only_paired`, as in a check, an export has no inner layer that the original lacks."""

    def __init__(self, backends: Mapping[str, Backend], *, only_paired: bool) -> None:
        self._backends, self._only_paired = backends, only_paired
        self._original: dict[str, _Tried] = {}
        """The first model to be ready, on each set of inputs."""

    def in_order(self) -> list[str]:
        """Exports come last, since their layers are named after another model's."""
        return sorted(self._backends, key=lambda x: isinstance(self._backends[x], OnnxBackend))

    def choose_layers(self, name: str) -> None:
        backend = self._backends[name]
        if isinstance(backend, OnnxBackend):
            original = next((each.model.info for each in self._original.values()), None)
            backend.choose_layers(original, only_paired=self._only_paired and bool(original))

    def confirmed(self, model: Model, trial: Trial | None, split: str) -> Model:
        """The model, without any inner layer that is seen not to be its namesake."""
        export = _Tried(model, trial)
        original, backend = self._original.setdefault(split, export), model.backend
        if not isinstance(backend, OnnxBackend):
            return model
        model.notes.left_out |= backend.left_out
        if original is export:
            return model
        ours, theirs = model.info.components, original.model.info.components
        inner = [x for x in ours if x in theirs and not backend.is_an_output(x)]
        other_width = [name for name in inner if ours[name].width != theirs[name].width]
        doubts = {
            "of another width": other_width if self._only_paired else [],
            "unlike the other's, though the outputs agree": _unlike(export, original, inner),
        }
        for reason, names in doubts.items():
            if names := [name for name in names if name in ours]:
                model.notes.left_out[reason] = f"{listing(names, 4)} ({reason})"
                ours = {name: x for name, x in ours.items() if name not in names}
        return replace(model, info=replace(model.info, components=ours))


def _unlike(export: _Tried, original: _Tried, layers: list[str]) -> list[str]:
    """Damage does not heal. So where the results agree, a layer that differs is another value, such
    as one into which the exporter has folded the next."""
    if export.trial is None or original.trial is None:
        return []
    ours, theirs = export.trial.found, original.trial.found
    mask = export.model.encoder.mask(export.trial.batch)

    def distance(name: str) -> float:
        x, y = ours[name], theirs[name]
        if mask is not None and x.shape == y.shape and x.ndim == 3 and x.shape[:2] == mask.shape:
            x, y = x[mask], y[mask]
        return gap(x, y) if np.isfinite(x).all() else np.inf

    shared = [name for name in ours if name in theirs and name not in layers]
    results = [name for name in (LOGITS, EMBEDDING, LAST_STATE) if name in shared] or shared
    if not results or any(distance(name) > _ROUNDING for name in results):
        return []
    return [name for name in layers if distance(name) > _UNLIKE]
