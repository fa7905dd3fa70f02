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
from twinlens.sources.examples import LABEL_KEYS
from twinlens.sources.patterns import select
from twinlens.sources.source import Source
from twinlens.subjects import LOGITS


class TorchModel:
    """Gives each component with examples on its first axis. `live.py` turns those into rows."""

    classes: Sequence[str] | None = None

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source
        self.warnings: list[str] = []

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.source.value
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
        return select(self._layer_names(), self.source.layers, self.name)

    def _layer_names(self) -> list[str]:
        return [name for name, _ in self.module.named_modules() if name]

    def encode(self, content: Any) -> Any:
        """The batch that the module is given for these examples."""
        if (
            isinstance(content, list)
            and not any(map(torch.is_tensor, content))
            and not self.source.forward
        ):
            raise InputError(f"{self.name} takes tensors. Give batches of them, or pass forward=.")
        return content

    def mask(self, batch: Any) -> np.ndarray | None:
        """Examples × positions: which are real, and which are padding."""
        given = self.source.mask
        if callable(given):
            return to_numpy(given(batch), "The mask").astype(bool)
        fields = batch[0] if isinstance(batch, list | tuple) else batch
        found = fields.get(given or "attention_mask") if isinstance(fields, Mapping) else None
        if given and found is None:
            raise InputError(f"The batches have no {given!r}. Pass mask= a key, or a function.")
        return None if found is None else to_numpy(found, "The mask") != 0

    def run(self, batch: Any, components: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """These components; or with None, all that there are, in forward order."""
        asked = {name.partition("#")[0] for name in components or self.layers}
        modules = set(self._layer_names())
        with hooks.watching(self.module, [n for n in self.layers if n in asked & modules]) as found:
            outputs = self._call(self._on_device(batch), components is None or LOGITS in asked)
        found = {name: self._features_last(name, x) for name, x in found.items()} | outputs
        if components is None:
            for name in set(self.source.layers or ()) & modules - found.keys():
                raise InputError(
                    f"{self.name} never calls {name}, or it returns no tensor. If it only holds "
                    f"other layers, choose those: '{name}.*'."
                )
        return found

    def _call(self, batch: Any, with_logits: bool) -> dict[str, np.ndarray]:
        if self.source.forward:
            output = self.source.forward(self.module, batch)
        else:
            given = batch[0] if isinstance(batch, list | tuple) else batch
            output = (
                self.module(**self._keywords(given)) if self._takes(given) else self.module(given)
            )
        scores = hooks.first_tensor(output, prefer=LOGITS)
        if scores is None or scores.ndim not in (1, 2, 3) or not scores.is_floating_point():
            return {}
        return {LOGITS: hooks.to_array(scores.reshape(-1, 1) if scores.ndim == 1 else scores)}

    def _keywords(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.module.forward).parameters
        any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {
            k: v for k, v in batch.items() if k not in LABEL_KEYS and (any_name or k in parameters)
        }

    def _takes(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and bool(self._keywords(batch))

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

    def _features_last(self, name: str, x: np.ndarray) -> np.ndarray:
        """Into the layouts that `pooling` expects."""
        axis = self.source.feature_axis
        if x.ndim < 3:
            return x.reshape(-1, 1) if x.ndim < 2 else x
        if axis is not None:
            return np.moveaxis(x, axis, -1 if x.ndim == 3 else 1)
        if x.ndim == 3 and self.source.pool != "flatten" and self._convolves:
            raise InputError(
                f"{self.name}/{name} has three axes, and either of the last two may hold its "
                "features. Pass feature_axis=1 (as Conv1d has them) or -1 to twinlens.subject."
            )
        return x

    @cached_property
    def _convolves(self) -> bool:
        return any(isinstance(layer, nn.Conv1d) for layer in self.module.modules())
