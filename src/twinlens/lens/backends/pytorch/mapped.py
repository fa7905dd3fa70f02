"""Weights that stay in their file, in the dtype they were stored in, and act as float32.

The system maps the file, and can drop its pages at any time, so a model takes no more memory of its
own than the weight that is in use. The same route feeds a GPU that is smaller than the model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from twinlens.errors import InputError

_aten = torch.ops.aten
_REARRANGING = (_aten.cat.default, _aten.stack.default, _aten.clone.default)
"""As transformers does to join a mixture's experts. These copy, but need no more digits."""
_EASY_BYTES = 2 * 10**9
"""With no budget, a model up to this size in float32 is raised once, which is a quarter faster."""


class Mapped(torch.Tensor):
    """A float32 tensor on some device, whose values are raised from `stored` for each operation."""

    stored: torch.Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, stored: torch.Tensor, device: torch.device) -> "Mapped":
        self: Mapped = torch.Tensor._make_wrapper_subclass(
            cls, stored.shape, strides=stored.stride(), dtype=torch.float32, device=device
        )
        self.stored = stored
        return self

    def raised(self) -> torch.Tensor:
        return self.stored.to(self.device).float()

    @classmethod
    def _dispatch(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, Mapped):
            if func is _aten.embedding.default:  # only the rows that are looked up
                return first.stored[args[1].cpu()].to(first.device).float()
            if func._schema.is_mutable:
                raise InputError(
                    "This model writes to its weights as it runs, so they cannot stay in their "
                    "file. Load it whole, with --dtype float32 (dtype='float32')."
                )
        parts = first if isinstance(first, list) else [first]
        if (func.is_view or func in _REARRANGING) and all(isinstance(x, Mapped) for x in parts):
            result = func(*tree_map_only(Mapped, lambda x: x.stored, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda x: Mapped(x, parts[0].device), result)
        args, kwargs = tree_map_only(Mapped, Mapped.raised, (args, kwargs))
        return func(*args, **kwargs)

    __torch_dispatch__: Any = _dispatch


def mapped_state(files: Iterable[Path]) -> dict[str, torch.Tensor]:
    """The tensors of safetensors files. None is read, but for vectors."""
    state = {}
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.offset_keys():
                x = file.get_tensor(name)
                is_matrix = x.ndim > 1 and x.is_floating_point() and x.dtype != torch.float64
                state[name] = Mapped(x, x.device) if is_matrix else x
    return state


class MappedWeights:
    """A model's `Mapped` parameters. If they fit easily, they are raised for as long as it runs."""

    def __init__(self, model: nn.Module, device: torch.device, memory: int | None) -> None:
        """It moves the rest of the model to the device."""
        self._places: dict[Any, list[tuple[nn.Module, str]]] = defaultdict(list)
        moved: dict[int, Any] = {}  # by identity, which keeps tied weights tied
        originals: list[Any] = [*model.parameters(), *model.buffers()]
        for x in originals:
            if isinstance(x, Mapped) and isinstance(x, nn.Parameter):
                moved[id(x)] = nn.Parameter(Mapped(x.stored, device), requires_grad=False)
            elif isinstance(x, nn.Parameter):
                moved[id(x)] = nn.Parameter(x.detach().to(device), requires_grad=False)
            else:
                moved[id(x)] = x.raised().to(device) if isinstance(x, Mapped) else x.to(device)
        for layer in model.modules():
            tables: list[dict[str, Any]] = [layer._parameters, layer._buffers]
            for table in tables:
                table.update({name: moved[id(x)] for name, x in table.items() if x is not None})
            for name, x in layer._parameters.items():
                if isinstance(x, Mapped):
                    self._places[x].append((layer, name))

        sizes = [4 * weight.numel() for weight in self._places]
        easy = _EASY_BYTES if memory is None else memory / 3
        if device.type == "cuda":
            easy = torch.cuda.mem_get_info(device)[0] / 2
        as_stored = all(x.stored.dtype == torch.float32 for x in self._places)
        costless = as_stored and device.type == "cpu"
        self._fits_easily, self._raised = costless or sum(sizes) <= easy, False
        self.bytes = 0
        """Of the host's memory, while it runs."""
        if device.type == "cpu" and not costless:
            self.bytes = sum(sizes) if self._fits_easily else max(sizes, default=0)

    def hold(self) -> None:
        if self._fits_easily and not self._raised:
            self._put(lambda weight: nn.Parameter(weight.raised(), requires_grad=False))
            self._raised = True

    def release(self) -> None:
        self._put(lambda weight: weight)
        self._raised = False

    def stored(self, layer: nn.Module, name: str) -> torch.Tensor:
        """A layer's weight as it lies in the file, if it does."""
        mapped = (x.stored for x, places in self._places.items() if (layer, name) in places)
        found: torch.Tensor = next(mapped, layer.get_parameter(name))
        return found

    def _put(self, change: Callable[[Mapped], Any]) -> None:
        for weight, places in self._places.items():
            parameter = change(weight)
            for layer, name in places:
                layer._parameters[name] = parameter


def least_bytes(state: Mapping[str, torch.Tensor]) -> int:
    """What running these takes on the CPU, if each is raised only while it is used."""
    raised = (x for x in state.values() if isinstance(x, Mapped) and x.stored.dtype != x.dtype)
    return max((4 * x.numel() for x in raised), default=0)
