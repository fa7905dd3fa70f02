"""Turning rows into the coordinates whose products are the moments."""

import numpy as np
import scipy
from array_api_compat import array_namespace
from jaxtyping import Float

from twinlens.lens.stats.devices import Array
from twinlens.lens.stats.moments import EXTRA, Frame, View, principal_axes

_COLUMNS_AT_ONCE = 4096


def typical_row(x: np.ndarray) -> Float[np.ndarray, " feature"]:
    """Each column's median over some of the rows.

    Unlike the mean it ignores a huge row, and it is one of the column's own values, so a
    constant column shifts to exactly zero.
    """
    some = x[:: max(1, len(x) // 64)]
    return np.array(np.sort(some, axis=0)[len(some) // 2], np.float64)


def augment(x: Array, shift: Array = 0.0) -> Array:
    """(x − shift, 1, 0) for each row, in float64. Only `directions` uses the last column."""
    xp = array_namespace(x)
    features = xp.astype(x, xp.float64, copy=False) - shift
    return _followed_by(features, xp.zeros_like(features[:, 0]))


def directions(x: Array) -> Array:
    """Unit rows. The last column marks the rows of zeros, which have no direction."""
    xp = array_namespace(x)
    x = xp.astype(x, xp.float64, copy=False)
    lengths = xp.linalg.vector_norm(x, axis=1)
    zeros = xp.astype(lengths == 0, xp.float64)
    return _followed_by(x / (lengths + zeros)[:, None], zeros)


def _followed_by(features: Array, extra: Array) -> Array:
    xp = array_namespace(features)
    return xp.concat([features, xp.ones_like(extra)[:, None], extra[:, None]], axis=1)


def is_wide(width: int, rows: int) -> bool:
    return width > rows + 1


def resolve(view: View, width: int, rows: int) -> View:
    """The view that is really computed. A narrow layer's own columns serve for three of them."""
    return view if view == "directions" or is_wide(width, rows) else "columns"


def coordinates(view: View, width: int, rows: int) -> int:
    """At most how many columns the view has, with the two that are added."""
    return 2 + (width if view == "columns" else min(width, rows + 1))


def reduced(view: View, x: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, Frame]:
    """All the rows of a wide layer, in about as many coordinates as there are rows."""
    if view == "span":
        return _span(x - shift, shift)
    root = _root(_gram(x, shift))
    if view == "geometry":
        return augment(root[:-1]), Frame(root[-1])
    z = directions(root[:-1] + root[-1])
    z[:, EXTRA] = ~x.any(axis=1)
    return z, Frame(np.zeros(len(root)))


def _span(shifted: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, Frame]:
    """The Gram matrix of the standardised columns has the correlation matrix's eigenvalues."""
    offset = shifted.mean(axis=0)
    centred = shifted - offset
    norms = np.linalg.norm(centred, axis=0)
    standard = centred / np.where(norms > 0, norms, 1)
    _, basis = principal_axes(standard @ standard.T)
    return augment(basis), Frame(shift + offset, basis.T @ centred)


def _gram(x: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The products of the shifted rows, with the shift itself as one more row."""
    gram = np.zeros((len(x) + 1, len(x) + 1))
    for start in range(0, x.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        part = np.vstack([x[:, columns] - shift[columns], shift[columns]])
        gram += part @ part.T
    return gram


def _root(gram: np.ndarray) -> np.ndarray:
    """R with R·Rᵀ = gram, by a pivoted Cholesky factorisation, which stops at its rank."""
    lengths = np.sqrt(gram.diagonal())
    scale = np.where(lengths > 0, lengths, 1)
    lower, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gram / np.outer(scale, scale), lower=1)
    lower = np.tril(lower)
    lower[:, rank:] = 0
    return np.asarray(lower[np.argsort(pivots)] * lengths[:, None])
