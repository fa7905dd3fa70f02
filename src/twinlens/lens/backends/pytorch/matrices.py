"""A PyTorch module's weight matrices, and running it with another model's in their place."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from twinlens.lens.backends.matrices import Matrix, Original, Precision, same_module
from twinlens.lens.backends.pytorch import hooks
from twinlens.lens.backends.pytorch.weight_size import bytes_of_weights
from twinlens.support.extras import is_a
from twinlens.support.memory import tolerating

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FAILURES = (RuntimeError, TypeError, ValueError, IndexError)


def originals_of(module: nn.Module) -> dict[str, Original]:
    found = {}
    for name, layer in module.named_modules():
        is_table, is_transposed = isinstance(layer, nn.Embedding), _is_transposed(layer)
        if name and (is_table or is_transposed or isinstance(layer, (nn.Linear, *_CONVOLUTIONS))):
            weight: Any = layer.weight
            inputs, outputs = weight.shape[:2] if is_table or is_transposed else weight.shape[1::-1]
            size = weight.numel() * getattr(weight, "stored", weight).element_size()
            is_plain = not isinstance(layer, _CONVOLUTIONS)
            found[name] = Original(inputs, outputs, size, is_table, is_plain)
    return found


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer has its inputs first."""
    return is_a(layer, "transformers.pytorch_utils", "Conv1D")


def versions_in(module: nn.Module, originals: Mapping[str, Original]) -> dict[str, Matrix]:
    """The modules at the same paths, of whatever class: quantised, say, or with an adapter."""
    layers, found = dict(module.named_modules()), {}
    for name, original in originals.items():
        if path := same_module(name, [name] if name in layers else list(layers)):
            # Weights that were only rounded take no less room, so they cost their whole size.
            saved = original.size - bytes_of_weights(layers[path])
            kept = Precision("original", saved if saved > 0 else original.size, 0)
            found[name] = Matrix(path, partial(_called, layers[path]), [kept], is_module=True)
    return found


def _called(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    weights = [each for each in layer.parameters() if not each.is_meta]
    kind = next((each.dtype for each in weights if each.is_floating_point()), x.dtype)
    given = x.to(
        weights[0].device if weights else x.device, kind if x.is_floating_point() else None
    )
    with hooks.evaluating(layer, seed=None, may_write=False):
        y: torch.Tensor = layer(given)
    return y


class Substitutes:
    """Another model's matrices, each fitted to a module of this one."""

    def __init__(self, module: nn.Module, matrices: Mapping[str, Matrix]) -> None:
        self._module, self._matrices = module, matrices
        self._reordered: dict[str, bool] = {}

    @contextmanager
    def watching(
        self, mask: np.ndarray | None, seen: Callable[[str, np.ndarray | None], None]
    ) -> Iterator[None]:
        """While it lasts, `seen` is told how much each matrix's result would change with the other
        model's version; or None, if that cannot be had, or if the matrix is used a second time."""
        calls: Counter[str] = Counter()

        def compare(name: str, layer: nn.Module, inputs: Any, y: Any) -> None:
            calls[name] += 1
            change = None
            if calls[name] == 1 and len(inputs) == 1:
                with tolerating(*_FAILURES):
                    change = hooks.to_array(self._result(name, inputs[0], y, mask) - y)
            seen(name, change)

        with ExitStack() as undo:
            for name in self._matrices:
                layer = self._module.get_submodule(name)
                undo.enter_context(layer.register_forward_hook(partial(compare, name)))
            yield

    @contextmanager
    def mixing(self, mask: np.ndarray | None, shares: Mapping[str, float]) -> Iterator[None]:
        """While it lasts, each of these matrices goes so far of the way to the other model's."""

        def mix(name: str, layer: nn.Module, inputs: Any, y: torch.Tensor) -> torch.Tensor:
            return torch.lerp(y, self._result(name, inputs[0], y, mask), shares[name])

        with ExitStack() as undo:
            for name in filter(shares.get, shares):
                layer = self._module.get_submodule(name)
                undo.enter_context(layer.register_forward_hook(partial(mix, name), prepend=True))
            yield

    def _result(
        self, name: str, x: torch.Tensor, y: torch.Tensor, mask: np.ndarray | None
    ) -> torch.Tensor:
        """What the other model's version gives for x, where this one's gives y."""
        matrix, layer = self._matrices[name], self._module.get_submodule(name)
        if matrix.is_module:
            return torch.as_tensor(matrix.apply(x)).to(y).view_as(y)
        given = x.cpu().numpy() if isinstance(layer, nn.Embedding) else hooks.to_array(x)
        real = np.ones(y.shape[:-1], bool)
        real = mask if mask is not None and mask.shape == real.shape else real
        pieces = [given[real]]
        if matrix.by_example and real.ndim > 1:
            pieces = [own[kept] for own, kept in zip(given, real, strict=True)]
        parts = list(map(matrix.apply, pieces))
        rows, places = torch.as_tensor(np.concatenate(parts)).to(y), torch.as_tensor(real)
        bias = None if matrix.has_bias else getattr(layer, "bias", None)
        bias = y.new_zeros(()) if bias is None else bias
        if matrix.other_order is not None:
            other = rows[:, torch.as_tensor(matrix.other_order)]
            if name not in self._reordered:
                own = y[places] - bias
                self._reordered[name] = bool((other - own).norm() < (rows - own).norm())
            rows = other if self._reordered[name] else rows
        result = y.clone()
        result[places] = rows * getattr(layer, "embed_scale", 1) + bias
        return result
