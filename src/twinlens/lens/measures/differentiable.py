"""Four measures as losses, written once on the array API for PyTorch and JAX.

Nothing here branches on a value, so it can be compiled. Where a score is undefined it is NaN.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from array_api_compat import array_namespace, device

from twinlens.lens.measures import linear_cka
from twinlens.lens.stats import hsic
from twinlens.lens.stats.devices import Array


def _centred(x: Array) -> Array:
    """Also scaled, which changes no score, and keeps fourth powers within float32."""
    xp = array_namespace(x)
    x = x - x[:1]  # so that a constant layer becomes exactly 0
    x = x - xp.mean(x, axis=0)
    return x / xp.max(xp.abs(x))


def _cka(x: Array, y: Array, *, unbiased: bool = False) -> Array:
    xp, layers = array_namespace(x, y), [_centred(x), _centred(y)]
    table = hsic.kernel_products([z[None, ...] for z in layers])
    if unbiased:  # each row is a group, and its sum over all the centred rows is 0
        rows = x.shape[0]
        own = xp.stack([xp.sum(z**2, axis=1) for z in layers])
        sums = hsic.RowSums(np.array([rows]), own.dtype)
        sums.add(
            [(xp.zeros_like(own)[None, :, :, None], own[:, :, None])], np.ones((1, rows), bool), 1
        )
        table = sums.unbiased(table - hsic.gram(own))
    return linear_cka.cka(hsic.Hsic(table[0, 0, 1], table[0, 0, 0], table[0, 1, 1]))


def _rbf_kernel(x: Array, bandwidth: float) -> Array:
    xp, n, x = array_namespace(x), x.shape[0], _centred(x)
    lengths = xp.sum(x**2, axis=1)
    apart = 1 - xp.eye(n, dtype=x.dtype, device=device(x))
    squared = apart * (lengths[:, None] + lengths - 2 * x @ x.T)
    ordered = xp.sort(xp.reshape(squared, (-1,)))
    median = (ordered[(n * n - 1) // 2] + ordered[n * n // 2]) / 2
    kernel = xp.expm1(squared / (-2 * bandwidth**2 * median))
    kernel = kernel - xp.mean(kernel, axis=0)
    return kernel - xp.mean(kernel, axis=1, keepdims=True)


def _cka_rbf(x: Array, y: Array, *, bandwidth: float) -> Array:
    xp, a, b = array_namespace(x, y), _rbf_kernel(x, bandwidth), _rbf_kernel(y, bandwidth)
    return xp.sum(a * b) / (xp.sum(a * a) ** 0.5 * xp.sum(b * b) ** 0.5)


def _procrustes(x: Array, y: Array) -> Array:
    xp, x, y = array_namespace(x, y), _centred(x), _centred(y)
    cross = x.T @ y
    finite = xp.where(xp.isfinite(cross), cross, xp.zeros_like(cross))  # or PyTorch's SVD raises
    return xp.sum(xp.linalg.svdvals(finite)) / (xp.sum(x**2) ** 0.5 * xp.sum(y**2) ** 0.5)


LOSSES: dict[str, Callable[..., Array]] = {
    "cka": _cka,
    "cka_debiased": partial(_cka, unbiased=True),
    "cka_rbf": _cka_rbf,
    "procrustes": _procrustes,
}
