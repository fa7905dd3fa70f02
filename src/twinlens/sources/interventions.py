"""Changing what a PyTorch module's layer returns, for the length of one call."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from twinlens.sources.hooks import first_tensor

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
        return x.data_ptr(), x.shape, x.stride(), x._version

    def note(site: Site, x: torch.Tensor) -> torch.Tensor:
        returned.setdefault(identity(x), (site, x))  # kept, so that its memory is not used again
        return x

    with tapping(module, {name for name, _ in module.named_modules() if name}, note):
        tensors = run()
    return {name: returned.get(identity(x), [None])[0] for name, x in tensors.items()}
