"""`score(..., differentiable=True)`: checking its arrays, and keeping them in their framework."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat as compat
import numpy as np

from twinlens.errors import InputError, ScoreWarning, Undefined, listing
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.activations import sampled
from twinlens.lens.measures.differentiable import LOSSES

_FEWEST_ROWS = {"cka_debiased": 4, "cka_rbf": 3}


def loss(x: Any, y: Any, choice: Choice, sample: int, seed: int) -> Any:
    name = choice.measure.name
    if name not in LOSSES:
        raise InputError(f"{name} has no gradient. These have: {listing(LOSSES)}.")
    x, y = _as_matrices(x, y)
    rows, xp = x.shape[0], compat.array_namespace(x)
    if rows < (fewest := _FEWEST_ROWS.get(name, 2)):
        raise Undefined(f"{name} needs at least {fewest} rows, and there are {rows}.")
    if choice.kind.samples_rows and rows > sample:
        text = f"{name} was computed on a sample of {sample:,} rows. Raise sample to use more."
        warnings.warn(text, ScoreWarning, stacklevel=3)
        chosen = xp.asarray(sampled(np.arange(rows), sample, seed), device=compat.device(x))
        x, y = xp.take(x, chosen, axis=0), xp.take(y, chosen, axis=0)
    with _in_own_precision(x):
        value = LOSSES[name](x, y, **choice.values)
    if not compat.is_lazy_array(value) and xp.isnan(value):
        raise Undefined(f"{name} is undefined here: a layer is constant, or holds NaN or infinity.")
    return value


def _in_own_precision(x: Any) -> AbstractContextManager[Any]:
    """Under PyTorch's autocast, the products would be taken in half precision."""
    if compat.is_torch_array(x):
        import torch

        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()


def _as_matrices(x: Any, y: Any) -> list[Any]:
    """Rows × features, in float32 at least. One side may be a fixed NumPy array."""
    own = [a for a in (x, y) if compat.is_torch_array(a) or compat.is_jax_array(a)]
    fixed = [a for a in (x, y) if isinstance(a, np.ndarray)]
    if not own or len(own) + len(fixed) != 2 or len(set(map(compat.is_jax_array, own))) > 1:
        raise InputError(
            "differentiable=True takes two PyTorch tensors or two JAX arrays; found "
            f"{type(x).__name__} and {type(y).__name__}."
        )
    if not (x.ndim and y.ndim) or x.shape[0] != y.shape[0]:
        raise InputError(
            f"The arrays have shapes {tuple(x.shape)} and {tuple(y.shape)}. Use the same rows."
        )
    xp, device = compat.array_namespace(*own), compat.device(own[0])
    kind = xp.float64 if any(a.dtype == xp.float64 for a in own) else xp.float32
    arrays = [
        xp.asarray(np.array(a), dtype=kind, device=device) if isinstance(a, np.ndarray) else a
        for a in (x, y)
    ]
    return [xp.reshape(xp.astype(a, kind), (a.shape[0], -1)) for a in arrays]
