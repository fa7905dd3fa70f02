"""Turning rows into the coordinates whose products are the moments."""

import numpy as np
import scipy
from jaxtyping import Float

from twinlens.lens.stats import device_views
from twinlens.lens.stats.devices import DeviceArray
from twinlens.lens.stats.moments import EXTRA, ONE, Frame, View, principal_axes

Augmented = Float[np.ndarray, "row column"]
"""Rows in some view, followed by a column of ones and one more column."""


def typical_stride(rows: int) -> int:
    """Which rows `typical_row` looks at. Given only those, it looks at them all."""
    return max(1, rows // 64)


def typical_row(x: np.ndarray) -> Float[np.ndarray, " feature"]:
    """Each column's median over some of the rows.

    Unlike the mean it ignores a huge row, and it is one of the column's own values, so a
    constant column shifts to exactly zero.
    """
    some = x[:: typical_stride(len(x))].astype(np.float64)
    return np.array(np.sort(some, axis=0)[len(some) // 2])


def augment(x: np.ndarray, shift: np.ndarray | float = 0.0, kind: type = np.float64) -> Augmented:
    """(x − shift, 1, ‖x − shift‖²) for each row."""
    z: np.ndarray = np.empty((len(x), x.shape[1] + 2), kind)
    features = z[:, :ONE]
    np.subtract(x, shift, out=features, dtype=kind)
    z[:, ONE], z[:, EXTRA] = 1, np.einsum("ij,ij->i", features, features)
    return z


def is_wide(width: int, rows: int) -> bool:
    return width > rows + 1


def resolve(view: View, width: int, rows: int) -> View:
    """The view that is really computed. A narrow layer's own columns serve for three of them."""
    return view if view == "directions" or is_wide(width, rows) else "columns"


def coordinates(view: View, width: int, rows: int) -> int:
    """At most how many columns the view has, with the two that are added."""
    return 2 + (width if view == "columns" else min(width, rows + 1))


def project(view: View, z: Augmented, shift: np.ndarray, *, wide: bool) -> tuple[Augmented, Frame]:
    """Rows in a view, given their columns. For a wide layer these must be all the rows."""
    if view == "columns":
        return z, Frame(shift)
    if view == "span":
        return _span(z[:, :ONE], shift)
    if wide:
        # R is a square root of the rows' Gram matrix, found without squaring anything.
        root = np.transpose(np.linalg.qr(np.vstack([z[:, :ONE], shift]).T, mode="r"))
        z, shift = augment(root[:-1]), root[-1]
    return (z, Frame(shift)) if view == "geometry" else _directions(z[:, :ONE] + shift)


def _span(shifted: np.ndarray, shift: np.ndarray) -> tuple[Augmented, Frame]:
    """The Gram matrix of the standardised columns has the correlation matrix's eigenvalues."""
    offset = shifted.mean(axis=0)
    centred = shifted - offset
    norms = np.linalg.norm(centred, axis=0)
    standard = centred / np.where(norms > 0, norms, 1)
    _, basis = principal_axes(standard @ standard.T)
    return augment(basis), Frame(shift + offset, basis.T @ centred)


def _directions(x: np.ndarray) -> tuple[Augmented, Frame]:
    """Unit rows. The last column marks the rows of zeros, which have no direction."""
    lengths = np.linalg.norm(x, axis=1)
    z = augment(x / np.where(lengths > 0, lengths, 1)[:, None])
    z[:, EXTRA] = lengths == 0
    return z, Frame(np.zeros(x.shape[1]))


def narrowed(x: np.ndarray | DeviceArray, *, single: bool) -> np.ndarray | None:
    """Rows with the same lengths and angles, and one more column than there are rows.

    It costs one Gram product, taken a few columns at a time, in float32 if `single` and on the
    host. None if that is out of range, so that the rows themselves can be checked.
    """
    n, some = len(x), x[:: max(1, len(x) // 5)].astype(np.float64)
    single = single and isinstance(x, np.ndarray) and x.dtype == np.float32
    kind = np.float32 if single else np.float64
    with np.errstate(over="ignore", invalid="ignore"):
        shift = some[np.argsort(np.abs(some).max(axis=1))[len(some) // 2]]
        gram = _gram(x, shift, kind) if isinstance(x, np.ndarray) else device_views.gram(x, shift)
    if not 1e-20 < gram.diagonal()[:n].max() < 1e20 or not np.isfinite(gram).all():
        return None
    root = _root(gram)
    squares = gram.diagonal()[:n]
    sizes = squares[:, None] + squares
    equal = sizes - 2 * gram[:n, :n] <= 4 * np.finfo(kind).eps * sizes
    return np.asarray(root[equal.argmax(axis=1)] + root[n])


def _gram(x: np.ndarray, shift: np.ndarray, kind: type) -> np.ndarray:
    """The products of the shifted rows, with the shift itself as one more row."""
    n, gram = len(x), np.zeros((len(x) + 1, len(x) + 1))
    block: np.ndarray = np.empty((n + 1, min(4096, x.shape[1])), kind)
    for start in range(0, x.shape[1], block.shape[1]):
        columns = slice(start, start + block.shape[1])
        part = block[:, : len(shift[columns])]
        part[n] = shift[columns]
        np.subtract(x[:, columns], part[n], out=part[:n], dtype=kind)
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
