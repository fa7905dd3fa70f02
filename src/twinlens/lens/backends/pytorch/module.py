"""The backend for any PyTorch module. Its layers are read and edited through forward hooks."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from twinlens.errors import InputError, Undefined, first_line
from twinlens.lens.backends.base import Edit, ModelBatch, ModelInfo, edited
from twinlens.lens.backends.batches import LABEL_KEYS, as_given, inputs_of, is_texts
from twinlens.lens.backends.matrices import Matrix, Original
from twinlens.lens.backends.pytorch import hooks
from twinlens.lens.backends.pytorch.attention import AttentionRecorder
from twinlens.lens.backends.pytorch.hooks import Site
from twinlens.lens.backends.pytorch.matrices import versions_in
from twinlens.lens.backends.pytorch.wrappers import unwrapped
from twinlens.lens.components import LOGITS, Shape
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.support.memory import is_out_of_memory, tolerating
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


def module_info(module: nn.Module, source: Source) -> ModelInfo:
    tensors = chain(module.parameters(), module.buffers())
    kinds = {each.dtype for each in module.parameters() if each.is_floating_point()}
    return ModelInfo(
        takes="anything" if source.forward else "tensors",
        outputs=source.outputs or "scores",
        bottleneck_layers=list(hooks.default_layers(module)),
        weight_bytes=sum(tensor.nbytes for tensor in tensors if tensor.device.type == "cpu"),
        tolerance=max([1e-4, *(4 * torch.finfo(kind).eps for kind in kinds)]),
        sequence_first=not all(getattr(each, "batch_first", True) for each in module.modules()),
        how_to_call=(
            "If it is not called as module(x) or module(**batch), pass forward= to "
            "twinlens.subject."
        ),
    )


class TorchBackend:
    def __init__(self, name: str, source: Source, notes: Notes) -> None:
        self._name, self._source, self._notes = name, source, notes
        self.info = self._described()

    def _described(self) -> ModelInfo:
        if isinstance(self.module, torch.jit.ScriptModule):
            raise InputError(
                f"{self._name} is TorchScript, which hides its layers. Pass the original."
            )
        return module_info(self.module, self._source)

    @property
    def module(self) -> Any:
        return unwrapped(self._source.value)

    @property
    def _patterns(self) -> list[str]:
        return [name.partition("#")[0] for name in self._source.layers or () if name != LOGITS]

    @cached_property
    def _layers(self) -> list[str]:
        """The modules whose results are components."""
        if self._source.layers is None:
            return [name for name in hooks.default_layers(self.module) if name != LOGITS]
        names = [name for name, _ in self.module.named_modules() if name]
        return select(names, self._patterns, self._name)

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        with self._editing(batch, edit or {}):
            self._record(batch, record, found)
        silent = [name for name in self._layers if name not in found] if record is None else []
        if named := [name for name in silent if name in self._patterns]:
            raise InputError(
                f"{self._name} never calls {named[0]}, or it returns no tensor. If it only holds "
                f"other layers, choose those: '{named[0]}.*'."
            )
        self._notes.left_out |= {name: f"{name} (never called)" for name in silent}
        return found

    def shapes_until_failure(self, batch: ModelBatch) -> dict[str, Shape]:
        found: dict[str, np.ndarray] = {}
        with tolerating(Exception):
            self._record(batch, None, found)
        return {name: x.shape for name, x in found.items()}

    def _record(
        self, batch: ModelBatch, record: Collection[str] | None, found: dict[str, np.ndarray]
    ) -> None:
        """A layer's second call is `NAME#2`."""
        asked = {name.partition("#")[0] for name in record or self._layers}

        def keep(site: Site, x: torch.Tensor) -> torch.Tensor:
            name, call = site
            # A copy, since an in-place ReLU may be about to write over it.
            found[name if call == 1 else f"{name}#{call}"] = hooks.to_array(x, copy=True)
            return x

        with hooks.tapping(self.module, asked & set(self._layers), keep), self._evaluating(batch):
            outputs = self._call(self._on_device(batch.inputs), record is None or LOGITS in asked)
        for name, tensor in outputs.items():
            if record is None or name in record:
                found[name] = hooks.to_array(tensor)

    def _evaluating(
        self, batch: ModelBatch, *, gradients: bool = False
    ) -> AbstractContextManager[None]:
        known = bool(self.info.components)
        return hooks.evaluating(self.module, batch.seed, gradients=gradients, may_write=not known)

    def _editing(self, batch: ModelBatch, edit: Edit) -> AbstractContextManager[None]:
        changes = {self._editable_site(layer, batch): change for layer, change in edit.items()}

        def patch(at: Site, x: torch.Tensor) -> torch.Tensor:
            return (
                torch.tensor(edited(hooks.to_array(x), changes[at])).to(x) if at in changes else x
            )

        return hooks.tapping(self.module, {name for name, _ in changes}, patch)

    def _editable_site(self, layer: str, batch: ModelBatch) -> Site:
        if self.info.output_fault:
            raise Undefined(self.info.output_fault)
        if (site := self._site(layer, batch)) is None:
            raise Undefined(f"no module of {self._name} returns {layer}, so it cannot be changed")
        return site

    def channels_first(self, name: str, axes: int) -> bool | None:
        """By the layer itself; or else by the whole model, if its layers are all of one habit."""
        own = name.partition("#")[0]
        layer = self.module.get_submodule(own) if own in self._layers else None
        built_in = type(layer).__module__.startswith("torch.")
        if built_in and isinstance(layer, _CHANNELS_LAST):
            return False
        if built_in and any(word in type(layer).__name__ for word in _CHANNELS_FIRST):
            return True
        rivals = _ON_SIGNALS if axes == 3 else (nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention)
        return None if any(isinstance(each, rivals) for each in self.module.modules()) else axes > 3

    def attention(self, batch: ModelBatch) -> dict[str, np.ndarray]:
        recorder = AttentionRecorder(len(batch.examples))
        with self._evaluating(batch), recorder:
            self._call(self._on_device(batch.inputs), with_logits=False)
        return recorder.found

    def gradients(
        self,
        batch: ModelBatch,
        layers: Collection[str],
        slope: Callable[[np.ndarray], np.ndarray],
        of: str = LOGITS,
    ) -> dict[str, np.ndarray | Undefined]:
        sites: dict[str, Site] = {}
        found: dict[str, np.ndarray | Undefined] = {}
        for layer in layers:
            try:
                sites[layer] = self._editable_site(layer, batch)
            except Undefined as reason:
                found[layer] = reason
        try:
            found |= self._gradients(batch, sites, slope, of) if sites else {}
        except (RuntimeError, Undefined) as error:
            if is_out_of_memory(error):
                raise
            text = f"{self._name} gives no gradient ({first_line(error)})"
            found |= dict.fromkeys(sites, Undefined(text))
        return found

    def _gradients(
        self,
        batch: ModelBatch,
        sites: Mapping[str, Site],
        slope: Callable[[np.ndarray], np.ndarray],
        of: str,
    ) -> dict[str, np.ndarray]:
        nudges: dict[Site, torch.Tensor] = {}
        results: dict[str, torch.Tensor] = {}
        wanted, last = set(sites.values()), self._site(of, batch) if of in self._layers else None

        def nudge(site: Site, x: torch.Tensor) -> torch.Tensor:
            if site == last:
                results[of] = x
            if site not in wanted:
                return x
            nudges[site] = x.new_zeros((), requires_grad=True).expand_as(x)
            return x + nudges[site]

        with (
            hooks.tapping(
                self.module, {name for name, _ in (*wanted, *filter(None, [last]))}, nudge
            ),
            self._evaluating(batch, gradients=True),
        ):
            outputs = self._call(self._on_device(batch.inputs), with_logits=of == LOGITS)
            scores = (outputs | results)[of]
            outer = torch.as_tensor(slope(hooks.to_array(scores))).to(scores)
            inputs = [nudges[site] for site in sites.values()]
            # In autograd's own thread, cuBLAS would warn that there is no CUDA context yet.
            with torch.autograd.set_multithreading_enabled(False):
                slopes = torch.autograd.grad(scores, inputs, outer, materialize_grads=True)
        return dict(zip(sites, map(hooks.to_array, slopes), strict=True))

    def module_of(self, layer: str, batch: ModelBatch) -> str | None:
        """The path of the module that gives a component, if one does."""
        site = self._site(layer, batch)
        return site[0] if site else None

    def matrices(self, originals: Mapping[str, Original]) -> dict[str, Matrix]:
        return versions_in(self.module, originals)

    def how_to_keep(self, precisions: Mapping[str, str]) -> tuple[str, str]:
        return "Leave these modules too as they are in the reference", repr(list(precisions))

    def _site(self, layer: str, batch: ModelBatch) -> Site | None:
        """Where a layer's values can be changed."""
        name, _, call = layer.partition("#")
        return name, int(call or 1)

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        if self._source.forward:
            given = as_given(batch, self._source.prefix or "") if is_texts(batch) else batch
            output = self._source.forward(self._source.value, given)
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
        real = scores.is_floating_point() or scores.is_quantized
        if not real and self.info.outputs != "classes":
            return {}
        if len(tensors) > 1 and not named:
            fault = f"{self._name} returns several tensors; pass a forward= that picks its outputs"
            self.info = replace(self.info, output_fault=fault)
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
                    f"A part of each batch may be labels, or the argument {name!r} of "
                    f"{self._name}. Say how it is called with forward=."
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
