"""The dtype and the device that a subject asks for, and float32 that is really float32."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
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


@contextmanager
def full_float32() -> Iterator[None]:
    """While it lasts, no library rounds the factors of a float32 product to TF32 or bfloat16.

    cuDNN does so by default, and cuBLAS and oneDNN do once a program has allowed it. PyTorch has
    older and newer switches for this, and raises if they disagree, so both are set.
    """
    backends: Any = torch.backends
    cuda, cudnn, onednn = backends.cuda, backends.cudnn, backends.mkldnn
    switches = [cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn]
    before = [switch.fp32_precision for switch in switches]
    older_cudnn = "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    # The older switch for products can be read only while the newer ones do not contradict it.
    cuda.matmul.fp32_precision = onednn.matmul.fp32_precision = "ieee"
    older_products = torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older_products)
        cudnn.allow_tf32 = older_cudnn
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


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
