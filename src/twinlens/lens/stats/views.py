"""Turning rows into the coordinates whose products are the moments."""

import numpy as np
from jaxtyping import Float

from twinlens.lens.stats.moments import EXTRA, ONE, Frame, View, principal_axes

Augmented = Float[np.ndarray, "row column"]
"""Rows in some view, followed by a column of ones and one more column."""


def typical_row(x: np.ndarray) -> Float[np.ndarray, " feature"]:
    """Each column's median over some of the rows.

    Unlike the mean it ignores a huge row, and it is one of the column's own values, so a
    constant column shifts to exactly zero.
    """
    some = x[:: max(1, len(x) // 64)].astype(np.float64)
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
