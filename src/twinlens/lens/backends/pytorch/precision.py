"""The dtype and the device that a subject asks for."""

import io
from contextlib import redirect_stderr
from copy import deepcopy
from typing import Any

import torch

from twinlens.errors import InputError, first_line, unknown
from twinlens.lens.source import Source
from twinlens.support.memory import is_out_of_memory

_DTYPES = ("float64", "float32", "float16", "bfloat16")


def placement(source: Source | None) -> tuple[torch.dtype | None, torch.device | None]:
    dtype, device = (source.dtype, source.device) if source else (None, None)
    if dtype is not None and (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    try:
        device = None if device is None else torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"PyTorch cannot use the device {device!r}: {first_line(error)}. Try 'cpu'."
        ) from None
    return None if dtype is None else getattr(torch, name), device


def default_device() -> torch.device:
    return torch.zeros(0, device="cuda" if torch.cuda.is_available() else "cpu").device


def converted(name: str, source: Source) -> Any:
    """A copy, so that the user's module stays as it is."""
    dtype, device = placement(source)
    if dtype is not None and getattr(source.value, "is_quantized", False):
        raise InputError(f"{name} is quantised, so it takes no dtype. Load it in that one instead.")
    module = deepcopy(source.value)
    if device is not None:
        module.to(device)
    if dtype is None:  # a quantised model refuses even `to(dtype=None)`
        return module
    # transformers keeps the frequencies of rotary positions in float32, whatever it loads in.
    kept = [(x, n, b) for x in module.modules() for n, b in x._buffers.items() if "inv_freq" in n]
    module.to(dtype=dtype)
    for layer, name, buffer in kept:
        layer._buffers[name] = buffer
    return module


def decompressed(model: Any, *, copy: bool) -> Any:
    """A compressed-tensors model unpacks its weights for good on its first call. That is done here,
    once, and to a copy if the model is the user's."""
    if not hasattr(model, "ct_decompress_hook"):
        return model
    model = deepcopy(model) if copy else model
    with redirect_stderr(io.StringIO()):  # it shows a progress bar
        model._forward_pre_hooks[model.ct_decompress_hook.id](model, ())
    return model
