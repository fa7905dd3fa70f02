"""Catching a PyTorch network's attention weights, however it computes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from twinlens.lens.backends.pytorch.hooks import to_array

_SOFTMAXES = (functional.softmax, torch.softmax, torch.Tensor.softmax)


class AttentionRecorder(TorchFunctionMode):
    """While it is entered, keeps each layer's weights as examples × heads × queries × keys.

    They come from `nn.MultiheadAttention`, from fused attention, or from a softmax over the last
    of four axes, or of three if the last two are equally long. No call's result is changed.
    """

    def __init__(self, examples: int) -> None:
        super().__init__()
        self._examples = examples
        self.found: dict[str, np.ndarray] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            self._keep(
                func(*args, **kwargs | {"need_weights": True, "average_attn_weights": False})[1]
            )
        elif func is functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            query, key, _ = (given.pop(name) for name in ("query", "key", "value"))
            # Blending the rows of the identity gives back the weights.
            identity = torch.eye(key.shape[-2]).to(key).expand(*key.shape[:-1], -1)
            self._keep(func(query, key, identity, *args[3:], **given))
        elif func in _SOFTMAXES:
            last = kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, result.ndim - 1)
            if last and (result.ndim != 3 or result.shape[1] == result.shape[2]):
                self._keep(result)
        return result

    def _keep(self, weights: torch.Tensor) -> None:
        if weights.ndim in (3, 4) and len(weights) == self._examples:
            heads = weights if weights.ndim == 4 else weights[:, None]
            self.found[f"attention.{len(self.found) + 1}"] = to_array(heads, copy=True)
