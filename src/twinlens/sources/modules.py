"""A PyTorch module as a model that can be run on batches."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from twinlens.errors import InputError
from twinlens.sources import hooks
from twinlens.sources.arrays import to_numpy
from twinlens.sources.batches import field_of, inputs_of, is_raw
from twinlens.sources.interventions import Site
from twinlens.sources.patterns import select
from twinlens.sources.pooling import with_features_at
from twinlens.sources.source import Source
from twinlens.subjects import LOGITS


class TorchModel:
    """Gives each component with examples on its first axis. `live.py` turns those into rows."""

    classes: Sequence[str] | None = None
    predicts: str | None = None
    """For a language model, which token the outputs at a position are about."""
    takes_padding = True

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source
        self.warnings: list[str] = []
        self._turned: set[str] = set()

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.source.value
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"{self.name} is TorchScript, which hides its layers. Pass the original."
            )
        return module

    def release(self) -> None:
        """The module is the caller's, and stays."""

    @cached_property
    def weight_bytes(self) -> int:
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
        """The batch that the module is given for these examples."""
        if not self.source.forward and is_raw(inputs_of(content)):
            raise InputError(f"{self.name} takes tensors. Give batches of them, or pass forward=.")
        return content

    def mask(self, batch: Any) -> np.ndarray | None:
        """Examples × positions: which are real, and which are padding."""
        given = self.source.mask
        found = given(batch) if callable(given) else field_of(batch, given or "attention_mask")
        if found is None and not given:
            return None
        if (mask := to_numpy(found, "The mask")).ndim != 2:
            raise InputError(
                f"The mask for {self.name} has shape {mask.shape}. Pass mask= a key of the batch "
                "or a function of it, giving examples × positions."
            )
        return mask.astype(bool)

    def run(self, batch: Any, components: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """These components; or with None, all that there are, in forward order."""
        asked = {name.partition("#")[0] for name in components or self.layers}
        modules = set(self._layer_names())
        watched = [name for name in self.layers if name in asked & modules]
        with hooks.watching(self.module, watched, self._turned) as found:
            outputs = self._call(self._on_device(batch), components is None or LOGITS in asked)
        found |= {name: hooks.to_array(tensor) for name, tensor in outputs.items()}
        found = {name: self.laid_out(name, x) for name, x in found.items()}
        if components is None:
            for name in set(self.source.layers or ()) & modules - found.keys():
                raise InputError(
                    f"{self.name} never calls {name}, or it returns no tensor. If it only holds "
                    f"other layers, choose those: '{name}.*'."
                )
        return found

    def scores(self, batch: Any) -> torch.Tensor:
        """The outputs, with classes on the last axis, still attached to their gradient."""
        with hooks.evaluating(self.module):
            scores = self._call(self._on_device(batch), with_logits=True)[LOGITS]
        return scores.movedim(self.source.feature_axis or -1, -1) if scores.ndim == 3 else scores

    def site(self, layer: str, sample: Any) -> Site | None:
        """Where a layer's values can be changed. `sample` is any few examples."""
        name, _, call = layer.partition("#")
        return name, int(call or 1)

    def totals(self, sample: Any) -> list[str]:
        """The layers that all of the computation passes through: its blocks, presumably."""
        return list(hooks.default_layers(self.module))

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
        """Into the layouts that `pooling` expects."""
        axis, x = self.source.feature_axis, x.swapaxes(0, 1) if name in self._turned else x
        if x.ndim < 3:
            return x.reshape(-1, 1) if x.ndim < 2 else x
        if axis is not None:
            return with_features_at(x, axis)
        if x.ndim == 3 and self.source.pool != "flatten" and self._convolves:
            raise InputError(
                f"{self.name}/{name} has three axes, and either of the last two may hold its "
                "features. Pass feature_axis=1 (as Conv1d has them) or -1 to twinlens.subject."
            )
        return x

    @cached_property
    def _convolves(self) -> bool:
        return any(isinstance(layer, nn.Conv1d) for layer in self.module.modules())
