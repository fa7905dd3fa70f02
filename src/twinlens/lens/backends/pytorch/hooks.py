"""Seeing or changing a PyTorch module's layers for one call, and leaving it as it was found."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from twinlens.lens.backends.pytorch.precision import full_float32
from twinlens.lens.backends.random_state import own_draws

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_INERT = (nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def default_layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The module's children, with any list of blocks, or holder of one, opened into its parts."""
    for name, child in module.named_children():
        holds_list = any(isinstance(inner, nn.ModuleList) for inner in child.children())
        sequence = isinstance(child, nn.Sequential) and not isinstance(
            module, (nn.Sequential, *_CONTAINERS)
        )
        if isinstance(child, _CONTAINERS) or holds_list or sequence:
            yield from default_layers(child, f"{prefix}{name}.")
        elif not isinstance(child, _INERT):
            yield prefix + name


def first_tensor(output: Any, prefer: str = "last_hidden_state") -> torch.Tensor | None:
    """What a layer gives, whether it returns a tensor, a tuple or a mapping."""
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, nn.utils.rnn.PackedSequence):
        return nn.utils.rnn.pad_packed_sequence(output, batch_first=True)[0]
    if isinstance(output, Mapping):
        output = [output.get(prefer), *output.values()]
    items = output if isinstance(output, list | tuple) else ()
    return next((found for found in map(first_tensor, items) if found is not None), None)


def to_array(tensor: torch.Tensor, *, copy: bool = False) -> np.ndarray:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    kind = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.detach().to("cpu", kind, copy=copy).numpy()


@contextmanager
def evaluating(
    module: nn.Module, seed: int | None, *, gradients: bool = False, may_write: bool = True
) -> Iterator[None]:
    """Watching for writes to the weights is slow, so it is only for a module that `may_write`."""
    with ExitStack() as undo, torch.inference_mode(False), torch.set_grad_enabled(gradients):
        undo.enter_context(own_draws(seed))
        modes = {inner: inner.training for inner in module.modules()}
        for inner in modes:
            _set_aside(inner, undo)
        if any(modes.values()):
            undo.callback(_restore_modes, modes)
            with suppress(NotImplementedError):  # an exported graph has its mode built in
                module.eval()
        # On its fast path, PyTorch's Transformer passes nested tensors and skips some hooks.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # compiled code ignores hooks that were added later
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(full_float32())
        with _UndoingWrites(module, undo) if may_write else nullcontext():
            yield


class _UndoingWrites(torch.overrides.TorchFunctionMode):
    """Some models write to their weights as they run: RWKV rescales them, and ActNorm fits them."""

    def __init__(self, module: nn.Module, undo: ExitStack) -> None:
        self._undo, self._weights = undo, set(map(_storage, module.parameters())) - {0}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place and args and _storage(args[0]) in self._weights:
            self._undo.callback(args[0].data.copy_, args[0].data.clone())
        elif func == _SET_DATA and _storage(args[0]) in self._weights:
            self._undo.callback(_SET_DATA, args[0], args[0].data)
        return func(*args, **kwargs or {})


def _storage(x: Any) -> int:
    """Where a plain tensor's values lie, or else 0."""
    with suppress(RuntimeError, ValueError):  # it is sparse, lazy or under vmap
        return x.untyped_storage().data_ptr() if type(x) in (torch.Tensor, nn.Parameter) else 0
    return 0


@contextmanager
def configured(config: Any, **settings: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in settings.items():
            undo.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, value)
        yield


def _set_aside(layer: nn.Module, undo: ExitStack) -> None:
    """It runs on copies of its buffers, caches and hooks, which are thrown away afterwards."""
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return  # its first call must finish building it
    own = vars(layer)
    found = dict(own)
    undo.callback(own.update, found)
    undo.callback(own.clear)
    own.update({name: copy(x) for name, x in found.items() if type(x) in (dict, list)})
    own["_forward_hooks"] = layer._forward_hooks.copy()  # transformers adds some, and keeps them
    for key, hook in list(layer._forward_hooks.items()):
        if getattr(hook, "__name__", "") == "output_capturing_hook":  # it must see any edit
            own["_forward_hooks"].move_to_end(key)
    if layer._forward_pre_hooks:  # one that prepares the weights may then remove itself
        undo.callback(layer._forward_pre_hooks.update, layer._forward_pre_hooks.copy())
    for name, buffer in layer._buffers.items():
        # Large ones of whole numbers are masks or packed weights, which nothing writes to.
        if buffer is not None and (buffer.is_floating_point() or buffer.numel() <= 4096):
            layer._buffers[name] = buffer.clone()
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm:
        layer.weight = nn.Parameter(layer.weight.clone())  # it shortens the rows that it looks up
    if "observer_enabled" in layer._buffers:  # or else the inputs would recalibrate it
        layer.get_buffer("observer_enabled").zero_()


def _restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    """By `train`, since a layer's own `eval` may have done more, such as merging weights."""
    for layer, training in modes.items():
        if layer.training != training:
            layer.train(training)


Site = tuple[str, int]
"""A module's name, and which of its calls, counted from 1."""
Tap = Callable[[Site, torch.Tensor], torch.Tensor]


@contextmanager
def tapping(module: nn.Module, names: set[str], tap: Tap) -> Iterator[None]:
    """Each of these layers returns `tap(site, x)` in place of its tensor x."""
    calls: Counter[str] = Counter()

    def hook(name: str, layer: nn.Module, _: Any, output: Any) -> Any:
        if (tensor := first_tensor(output)) is None:
            return None
        calls[name] += 1
        changed = tap((name, calls[name]), tensor)
        return None if changed is tensor else _swapped(output, tensor, changed)

    with ExitStack() as undo:
        for name in names:
            undo.enter_context(
                module.get_submodule(name).register_forward_hook(partial(hook, name))
            )
        yield


def _swapped(output: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    """The output with one tensor exchanged, wherever in it that lies."""
    if output is old:
        return new
    if isinstance(output, nn.utils.rnn.PackedSequence):  # `old` is its padded copy
        order = slice(None) if output.sorted_indices is None else output.sorted_indices
        lengths = nn.utils.rnn.pad_packed_sequence(output)[1].to(new.device)[order].cpu()
        packed = nn.utils.rnn.pack_padded_sequence(new[order], lengths, batch_first=True)
        return output._replace(data=packed.data)
    if isinstance(output, dict):
        output = copy(output)
        for key in list(output):
            output[key] = _swapped(output[key], old, new)
    elif isinstance(output, list | tuple):
        items = [_swapped(item, old, new) for item in output]
        return getattr(type(output), "_make", type(output))(items)
    return output


def sources_of(
    module: nn.Module, run: Callable[[], Mapping[str, torch.Tensor]]
) -> dict[str, Site | None]:
    """For each tensor that `run` gives, the first call of a layer that returned those numbers."""
    returned: dict[Any, tuple[Site, torch.Tensor]] = {}

    def identity(x: torch.Tensor) -> Any:
        return x.data_ptr(), x.shape, x.stride(), 0 if x.is_inference() else x._version

    def note(site: Site, x: torch.Tensor) -> torch.Tensor:
        returned.setdefault(identity(x), (site, x))  # kept, so that its memory is not used again
        return x

    with tapping(module, {name for name, _ in module.named_modules() if name}, note):
        tensors = run()
    return {name: returned.get(identity(x), [None])[0] for name, x in tensors.items()}
