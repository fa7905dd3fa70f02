"""Four measures as losses, written once on the array API for PyTorch and JAX.

Nothing here branches on a value, so it can be compiled. Where a score is undefined it is NaN.
"""

from collections.abc import Callable
from typing import Any

from array_api_compat import array_namespace, device

Array = Any


def _centred(x: Array) -> Array:
    """Also scaled, which changes no score, and keeps fourth powers within float32."""
    xp = array_namespace(x)
    x = x - x[:1]  # so that a constant layer becomes exactly 0
    x = x - xp.mean(x, axis=0)
    return x / xp.max(xp.abs(x))


def _products(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """‖XᵀY‖², ‖XᵀX‖² and ‖YᵀY‖², through the rows' products if there are fewer of those."""
    xp = array_namespace(x, y)
    if x.shape[0] < max(x.shape[1], y.shape[1]):
        a, b = x @ x.T, y @ y.T
        return xp.sum(a * b), xp.sum(a * a), xp.sum(b * b)
    return xp.sum((x.T @ y) ** 2), xp.sum((x.T @ x) ** 2), xp.sum((y.T @ y) ** 2)


def _cka(x: Array, y: Array) -> Array:
    both, first, second = _products(_centred(x), _centred(y))
    return both / (first**0.5 * second**0.5)


def _cka_debiased(x: Array, y: Array) -> Array:
    xp, n = array_namespace(x, y), x.shape[0]
    x, y = _centred(x), _centred(y)
    a, b = xp.sum(x**2, axis=1), xp.sum(y**2, axis=1)

    def hsic(product: Array, a: Array, b: Array) -> Array:
        return product - n / (n - 2) * xp.sum(a * b) + xp.sum(a) * xp.sum(b) / ((n - 1.0) * (n - 2))

    both, first, second = _products(x, y)
    return hsic(both, a, b) / (hsic(first, a, a) ** 0.5 * hsic(second, b, b) ** 0.5)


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
    "cka_debiased": _cka_debiased,
    "cka_rbf": _cka_rbf,
    "procrustes": _procrustes,
}
