"""The dtype and the device that a subject asks for."""

from copy import deepcopy
from typing import Any

import torch

from twinlens.errors import InputError, first_line, unknown
from twinlens.lens.sources.source import Source

_DTYPES = ("float64", "float32", "float16", "bfloat16")


def placement(source: Source | None) -> tuple[torch.dtype | None, torch.device | None]:
    dtype, device = (source.dtype, source.device) if source else (None, None)
    if dtype is not None and (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise unknown("dtype", name, _DTYPES)
    try:
        device = None if device is None else torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(
            f"PyTorch cannot use the device {device!r}: {first_line(error)}. Try 'cpu'."
        ) from None
    return None if dtype is None else getattr(torch, name), device


def converted(source: Source) -> Any:
    """A copy, so that the user's module stays as it is."""
    dtype, device = placement(source)
    module = deepcopy(source.value).to(device=device)
    # transformers keeps the frequencies of rotary positions in float32, whatever it loads in.
    kept = [(x, n, b) for x in module.modules() for n, b in x._buffers.items() if "inv_freq" in n]
    module.to(dtype=dtype)
    for layer, name, buffer in kept:
        layer._buffers[name] = buffer
    return module
