"""A PyTorch module as a model that can be run on batches."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from twinlens.errors import InputError, Undefined, first_line
from twinlens.lens.sources.models.batches import inputs_of, is_raw
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.attention import AttentionRecorder
from twinlens.lens.sources.models.pytorch.hooks import Site
from twinlens.lens.sources.patterns import select
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import LOGITS


class TorchModel(Model):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        self._packed: set[str] = set()

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.source.value
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{self.name} is TorchScript, which hides its layers. Pass the original."
            )
        return module

    @cached_property
    def weight_bytes(self) -> int:  # type: ignore[override]
        tensors = chain(self.module.parameters(), self.module.buffers())
        return sum(tensor.nbytes for tensor in tensors if tensor.device.type == "cpu")

    @cached_property
    def layers(self) -> list[str]:
        if self.source.layers is None:
            return [name for name in hooks.default_layers(self.module) if name != LOGITS]
        patterns = [name.partition("#")[0] for name in self.source.layers if name != LOGITS]
        return select(self._layer_names(), patterns, self.name)

    def _layer_names(self) -> list[str]:
        return [name for name, _ in self.module.named_modules() if name]

    def encode(self, content: Any) -> Any:
        if not self.source.forward and is_raw(inputs_of(content)):
            raise InputError(f"{self.name} takes tensors. Give batches of them, or pass forward=.")
        return content

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        """A layer's second call is `NAME#2`."""
        asked = {name.partition("#")[0] for name in components or self.layers}
        modules, found = set(self._layer_names()), {}

        def keep(site: Site, x: torch.Tensor) -> torch.Tensor:
            name, call = site
            # A copy, since an in-place ReLU may be about to write over it.
            found[name if call == 1 else f"{name}#{call}"] = hooks.to_array(x, copy=True)
            return x

        with (
            hooks.tapping(self.module, asked & modules & set(self.layers), keep, self._packed),
            torch.no_grad(),
        ):
            outputs = self._run(batch, with_logits=components is None or LOGITS in asked)
        found |= {name: hooks.to_array(tensor) for name, tensor in outputs.items()}
        silent = sorted(set(self.source.layers or ()) & modules - found.keys())
        if components is None and silent:
            raise InputError(
                f"{self.name} never calls {silent[0]}, or it returns no tensor. If it only holds "
                f"other layers, choose those: '{silent[0]}.*'."
            )
        return found

    def attention(self, batch: Any, examples: int) -> dict[str, np.ndarray]:
        recorder = AttentionRecorder(examples)
        with recorder, torch.no_grad():
            self._run(batch, with_logits=False)
        return recorder.found

    def totals(self, batch: Any) -> list[str]:
        return list(hooks.default_layers(self.module))

    def fixed(self, layer: str, batch: Any) -> str:
        if self._site(layer, batch) is None:
            return f"no module of {self.name} returns {layer}, so it cannot be changed"
        return ""

    def patched(
        self, batch: Any, layer: str, edit: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        site = self._site(layer, batch)
        assert site is not None

        def patch(at: Site, x: torch.Tensor) -> torch.Tensor:
            return torch.as_tensor(edit(hooks.to_array(x))).to(x) if at == site else x

        with hooks.tapping(self.module, {site[0]}, patch):
            return self(batch, [LOGITS])[LOGITS]

    def gradients(
        self, batch: Any, layers: Collection[str], slope: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, np.ndarray]:
        sites = {layer: site for layer in layers if (site := self._site(layer, batch))}
        nudges: dict[Site, torch.Tensor] = {}

        def nudge(site: Site, x: torch.Tensor) -> torch.Tensor:
            if site not in sites.values():
                return x
            nudges[site] = torch.zeros_like(x, requires_grad=True)
            return x + nudges[site]

        try:
            with (
                hooks.tapping(self.module, {name for name, _ in sites.values()}, nudge),
                torch.enable_grad(),
            ):
                scores = self._run(batch, with_logits=True)[LOGITS]
                outer = torch.as_tensor(slope(hooks.to_array(scores))).to(scores)
                inputs = [nudges[site] for site in sites.values()]
                slopes = torch.autograd.grad(scores, inputs, outer, materialize_grads=True)
        except RuntimeError as error:
            raise Undefined(first_line(error)) from None
        return dict(zip(sites, map(hooks.to_array, slopes), strict=True))

    def _site(self, layer: str, batch: Any) -> Site | None:
        """Where a layer's values can be changed."""
        name, _, call = layer.partition("#")
        return name, int(call or 1)

    def _run(self, batch: Any, *, with_logits: bool) -> dict[str, torch.Tensor]:
        with hooks.evaluating(self.module):
            return self._call(self._on_device(batch), with_logits)

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        if self.source.forward:
            output = self.source.forward(self.module, batch)
        else:
            inputs = inputs_of(batch)
            if not isinstance(inputs, Mapping):
                output = self.module(inputs)
            elif keywords := self._keywords(inputs):
                output = self.module(**keywords)
            else:  # none of its keys is a parameter: it is one input, or meant to be taken whole
                output = self.module(*inputs.values()) if len(inputs) == 1 else self.module(inputs)
        scores = hooks.first_tensor(output, prefer=LOGITS)
        if scores is None or scores.ndim not in (1, 2, 3) or not scores.is_floating_point():
            return {}
        several = isinstance(output, list | tuple) and sum(map(torch.is_tensor, output)) > 1
        if several and not self.warnings:
            self.warnings.append(
                f"{self.name} returns several tensors, and the first is taken for its outputs. "
                "To choose another, pass forward=."
            )
        return {LOGITS: scores}

    def _keywords(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.module.forward).parameters
        any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {key: value for key, value in inputs.items() if any_name or key in parameters}

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._on_device(inner) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._on_device, value))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.tensor(value)
        weights = next(self.module.parameters(), None)
        if not isinstance(value, torch.Tensor) or weights is None:
            return value
        # A copy, in case the module writes over its input before the next subject reads it.
        floating = value.is_floating_point() and weights.is_floating_point()
        return value.to(weights.device, weights.dtype if floating else None, copy=True)

    def laid_out(self, name: str, x: np.ndarray) -> np.ndarray:
        if x.ndim == 3 and name != LOGITS and self._has_positions_first(name.partition("#")[0]):
            x = x.swapaxes(0, 1)
        doubtful = self.source.feature_axis is None and self.source.pool != "flatten"
        if x.ndim == 3 and doubtful and self._convolves:
            raise InputError(
                f"{self.name}/{name} has three axes, and either of the last two may hold its "
                "features. Pass feature_axis=1 (as Conv1d has them) or -1 to twinlens.subject."
            )
        return super().laid_out(name, x)

    def _has_positions_first(self, name: str) -> bool:
        return name not in self._packed and hooks.has_positions_first(self.module, name)

    @cached_property
    def _convolves(self) -> bool:
        return any(isinstance(layer, nn.Conv1d) for layer in self.module.modules())
