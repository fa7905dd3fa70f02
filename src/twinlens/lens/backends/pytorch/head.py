"""A language model's output layer, apart from the model, so that logits can be made in slices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from twinlens.lens.backends.pytorch.precision import default_device, full_float32
from twinlens.support.files import write_whole

_VALUES_AT_ONCE = 2**21
"""Of a weight that is stored in another dtype. So few are converted within the cache."""


def before(layer: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> RemovableHandle:
    """While it lasts, the layer is given `change(x)` in place of x."""
    return layer.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))


@dataclass(frozen=True, eq=False)
class OutputLayer:
    """A `Head`: cap · tanh(scale · (x Wᵀ + b) / cap), or the same with no cap."""

    weight: torch.Tensor
    """Classes × features, in whichever dtype it was stored."""
    bias: torch.Tensor | None
    scale: float
    cap: float | None
    dtype: torch.dtype
    """That of the model's own arithmetic."""
    device: torch.device

    @staticmethod
    def of(model: Any, config: Any, weight: torch.Tensor) -> "OutputLayer":
        """As the config declares it. Whoever uses it must check that against the model's logits."""
        layer = model.get_output_embeddings()
        bias = layer.bias
        if (extra := getattr(model, "final_logits_bias", None)) is not None:  # as in BART
            bias = extra[0] if bias is None else bias + extra[0]
        scale = getattr(config, "logit_scale", None) or 1
        scale /= getattr(config, "logits_scaling", None) or 1
        cap = getattr(config, "final_logit_softcapping", None)
        return OutputLayer(weight, bias, scale, cap, layer.weight.dtype, layer.weight.device)

    def save(self, path: Path) -> dict[str, Any]:
        """It gives what `load` needs besides the file."""
        weight = self.weight.detach().cpu()
        if torch.equal(half := weight.bfloat16(), weight):  # as when it was only raised to float32
            weight = half
        bias = {} if self.bias is None else {"bias": self.bias.detach().cpu().clone()}
        write_whole(path, safetensors.torch.save({"weight": weight.contiguous()} | bias))
        return {
            "scale": self.scale,
            "cap": self.cap,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    @staticmethod
    def load(path: Path, saved: Mapping[str, Any]) -> "OutputLayer":
        found = safetensors.torch.load_file(path)
        dtype = getattr(torch, saved["dtype"])
        return OutputLayer(
            found["weight"],
            found.get("bias"),
            saved["scale"],
            saved["cap"],
            dtype,
            default_device(),
        )

    @torch.no_grad()
    @full_float32()
    def __call__(self, states: np.ndarray) -> torch.Tensor:
        x = torch.tensor(states).to(self.device, self.dtype)
        if (self.weight.dtype, self.weight.device) == (x.dtype, x.device):
            logits = functional.linear(x, self.weight)
        else:
            logits = x.new_empty(len(x), len(self.weight))
            step = max(1, _VALUES_AT_ONCE // self.weight.shape[1])
            for start in range(0, len(self.weight), step):
                part = self.weight[start : start + step].to(x.device).to(x.dtype)
                torch.mm(x, part.T, out=logits[:, start : start + step])
        if self.bias is not None:
            logits += self.bias.to(logits)
        if self.scale != 1:
            logits *= self.scale
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits if logits.dtype == torch.float64 else logits.float()
