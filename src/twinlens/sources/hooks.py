"""Watching a PyTorch module's layers during one call, and leaving the module as it was found."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_TRANSFORMERS = (
    *(nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)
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
    kind = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.detach().to("cpu", kind, copy=copy).numpy()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for inner in module.modules():
            undo.callback(setattr, inner, "training", inner.training)
            inner.training = False
        # On its fast path, PyTorch's Transformer passes nested tensors and skips some hooks.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@contextmanager
def watching(
    module: nn.Module, layers: Sequence[str], turned: set[str]
) -> Iterator[dict[str, np.ndarray]]:
    """Run in evaluation mode, and keep each layer's output. A second call is `NAME#2`.

    The outputs that have positions on their first axis are noted in `turned`.
    """
    found: dict[str, np.ndarray] = {}

    def keep(name: str, layer: nn.Module, _: Any, output: Any) -> None:
        if (tensor := first_tensor(output)) is None:
            return
        calls = sum(key.partition("#")[0] == name for key in found)
        key = f"{name}#{calls + 1}" if calls else name
        packed = isinstance(output, tuple) and isinstance(output[0], nn.utils.rnn.PackedSequence)
        if tensor.ndim == 3 and not packed and _has_positions_first(module, name):
            turned.add(key)
        found[key] = to_array(tensor, copy=True)  # an in-place ReLU may be about to write over it

    with ExitStack() as undo, evaluating(module), torch.no_grad():
        for name in layers:
            undo.enter_context(
                module.get_submodule(name).register_forward_hook(partial(keep, name))
            )
        yield found


def _has_positions_first(module: nn.Module, name: str) -> bool:
    """PyTorch's sequence layers do by default, and so then does everything inside a Transformer."""
    parts = name.split(".")
    outer = (module.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
    holders = [layer for layer in outer if isinstance(layer, _TRANSFORMERS)]
    own = module.get_submodule(name)
    inside = own.modules() if isinstance(own, _TRANSFORMERS) else [own]
    related = [*inside, *(part for holder in holders for part in holder.modules())]
    return any(getattr(part, "batch_first", True) is False for part in related)
