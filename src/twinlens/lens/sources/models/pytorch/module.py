"""A PyTorch module as a model that can be run on batches."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from twinlens.errors import InputError, Undefined, first_line
from twinlens.lens.sources.models.batches import LABEL_KEYS, as_given, inputs_of, is_raw, is_texts
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.attention import AttentionRecorder
from twinlens.lens.sources.models.pytorch.hooks import Site
from twinlens.lens.sources.models.pytorch.wrappers import unwrapped
from twinlens.lens.subjects import LOGITS
from twinlens.support.patterns import select

_CHANNELS_FIRST = ("Conv", "BatchNorm", "InstanceNorm", "GroupNorm", "Pool")
_CHANNELS_LAST = (
    nn.Linear,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.Embedding,
    nn.RNNBase,
    nn.MultiheadAttention,
)


_ON_SIGNALS = (nn.Conv1d, nn.ConvTranspose1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d)


class TorchModel(Model):
    how_to_call = (
        "If it is not called as module(x) or module(**batch), pass forward= to twinlens.subject."
    )

    @property
    def module(self) -> nn.Module:
        module: nn.Module = unwrapped(self.source.value)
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
    def tolerance(self) -> float:  # type: ignore[override]
        kinds = {each.dtype for each in self.module.parameters() if each.is_floating_point()}
        return max([1e-4, *(4 * torch.finfo(kind).eps for kind in kinds)])

    @cached_property
    def sequence_first(self) -> bool:  # type: ignore[override]
        return not all(getattr(each, "batch_first", True) for each in self.module.modules())

    @property
    def _patterns(self) -> list[str]:
        return [name.partition("#")[0] for name in self.source.layers or () if name != LOGITS]

    @cached_property
    def layers(self) -> list[str]:
        if self.source.layers is None:
            return [name for name in hooks.default_layers(self.module) if name != LOGITS]
        names = [name for name, _ in self.module.named_modules() if name]
        return select(names, self._patterns, self.name)

    def encode(self, content: Any) -> Any:
        if not self.source.forward and is_raw(inputs_of(content)):
            raise InputError(f"{self.name} takes tensors. Give batches of them, or pass forward=.")
        if isinstance(content, pd.DataFrame) and not self.source.forward:
            raise InputError(f"{self.name} takes tensors. Pass the data frame's .to_numpy().")
        return content

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        self._record(batch, components, found)
        silent = [name for name in self.layers if name not in found] if components is None else []
        if named := [name for name in silent if name in self._patterns]:
            raise InputError(
                f"{self.name} never calls {named[0]}, or it returns no tensor. If it only holds "
                f"other layers, choose those: '{named[0]}.*'."
            )
        self.notes.left_out += [f"{name} (never called)" for name in silent]
        return found

    def shapes(self, batch: Any) -> dict[str, tuple[int, ...]]:
        found: dict[str, np.ndarray] = {}
        with suppress(Exception):  # the layers before the one that fails have still had their say
            self._record(batch, None, found)
        return {name: x.shape for name, x in found.items()}

    def _record(
        self, batch: Any, components: Collection[str] | None, found: dict[str, np.ndarray]
    ) -> None:
        """A layer's second call is `NAME#2`."""
        asked = {name.partition("#")[0] for name in components or self.layers}

        def keep(site: Site, x: torch.Tensor) -> torch.Tensor:
            name, call = site
            # A copy, since an in-place ReLU may be about to write over it.
            found[name if call == 1 else f"{name}#{call}"] = hooks.to_array(x, copy=True)
            return x

        with (
            hooks.tapping(self.module, asked & set(self.layers), keep),
            hooks.evaluating(self.module, self.draw),
        ):
            outputs = self._call(self._on_device(batch), components is None or LOGITS in asked)
        found |= {name: hooks.to_array(tensor) for name, tensor in outputs.items()}

    def channels_first(self, name: str, axes: int) -> bool | None:
        """By the layer itself; or else by the whole model, if its layers are all of one habit."""
        own = name.partition("#")[0]
        layer = self.module.get_submodule(own) if own in self.layers else None
        built_in = type(layer).__module__.startswith("torch.")
        if built_in and isinstance(layer, _CHANNELS_LAST):
            return False
        if built_in and any(word in type(layer).__name__ for word in _CHANNELS_FIRST):
            return True
        rivals = _ON_SIGNALS if axes == 3 else (nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention)
        return None if any(isinstance(each, rivals) for each in self.module.modules()) else axes > 3

    def attention(self, batch: Any, examples: int) -> dict[str, np.ndarray]:
        recorder = AttentionRecorder(examples)
        with hooks.evaluating(self.module, self.draw), recorder:
            self._call(self._on_device(batch), with_logits=False)
        return recorder.found

    def totals(self, batch: Any) -> list[str]:
        return list(hooks.default_layers(self.module))

    def fixed(self, layer: str, batch: Any) -> str:
        if self.output_fault:
            return self.output_fault
        if self._site(layer, batch) is None:
            return f"no module of {self.name} returns {layer}, so it cannot be changed"
        return ""

    def patching(
        self, batch: Any, layers: Collection[str], edit: Callable[[str, np.ndarray], np.ndarray]
    ) -> AbstractContextManager[None]:
        names = {site: layer for layer in layers if (site := self._site(layer, batch))}

        def patch(at: Site, x: torch.Tensor) -> torch.Tensor:
            return torch.tensor(edit(names[at], hooks.to_array(x))).to(x) if at in names else x

        return hooks.tapping(self.module, {name for name, _ in names}, patch)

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
                hooks.evaluating(self.module, self.draw, gradients=True),
            ):
                scores = self._call(self._on_device(batch), with_logits=True)[LOGITS]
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

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        if self.source.forward:
            given = as_given(batch, self.prefix) if is_texts(batch) else batch
            output = self.source.forward(self.source.value, given)
        else:
            inputs = inputs_of(batch)
            self._check_labels(batch)
            if not isinstance(inputs, Mapping):
                output = self.module(inputs)
            elif keywords := self._keywords(inputs):
                output = self.module(**keywords)
            else:  # none of its keys is a parameter: it is one input, or meant to be taken whole
                output = self.module(*inputs.values()) if len(inputs) == 1 else self.module(inputs)
        output = output._asdict() if hasattr(output, "_asdict") else output
        named = isinstance(output, Mapping) and LOGITS in output
        parts = list(output.values()) if isinstance(output, Mapping) else output
        tensors = (
            [x for x in parts if getattr(x, "ndim", 0)] if type(parts) in (list, tuple) else []
        )
        scores = hooks.first_tensor(output if named else tensors or output, prefer=LOGITS)
        if scores is None or scores.ndim not in (1, 2, 3):
            return {}
        if not (scores.is_floating_point() or scores.is_quantized or self.outputs == "classes"):
            return {}
        if len(tensors) > 1 and not named:
            self.output_fault = (
                f"{self.name} returns several tensors; pass a forward= that returns its outputs"
            )
        return {LOGITS: scores}

    @cached_property
    def _signature(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.module.forward).parameters

    def _check_labels(self, batch: Any) -> None:
        """What is taken for labels is not passed on, though the module may want it."""
        unfilled = []
        if isinstance(batch, Mapping):
            unfilled = [key for key in LABEL_KEYS if key in batch and key in self._signature]
        elif isinstance(batch, list | tuple) and len(batch) == 2:
            plain = [n for n, p in self._signature.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            unfilled = plain[1:2]
            if unfilled and "mask" in unfilled[0] and np.ndim(batch[1]) == 1:
                return  # one number for each example is no mask
        for name in set(unfilled) - {"labels", "targets"}:  # those only make it give a loss
            if any(self._signature[name].default is x for x in (None, inspect.Parameter.empty)):
                raise InputError(
                    f"A part of each batch may be labels, or the argument {name!r} of {self.name}. "
                    "Say how it is called with forward=."
                )

    def _keywords(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self._signature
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
        # An offloaded weight is a placeholder, and its layer fetches its own inputs.
        device = value.device if weights.is_meta else weights.device
        return value.to(device, weights.dtype if floating else None, copy=True)
