"""Distances between rows, a block of rows at a time."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from twinlens.errors import BadRow, Undefined
from twinlens.lens.stats.ranks import ranks
from twinlens.lens.stats.triangles import Triangle, triangle_rows
from twinlens.lens.stats.views import typical_row

Activations = Float[np.ndarray, "row feature"]

BLOCK_VALUES = 2**20
ROUNDING = 1e-6
"""What float32 activations may leave in a distance, as a share of it."""


def unit_rows(x: Activations) -> Activations:
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    if not lengths.all():
        raise BadRow(int(lengths.argmin()), "is all zeros, so it has no cosine with another")
    return np.asarray(x / lengths)


def squared_distances(x: Activations) -> Iterator[tuple[int, Float[np.ndarray, "block row"]]]:
    """Each block's first row, and its rows' squared Euclidean distances to every row.

    Equal rows come out at exactly 0, and equal distances exactly equal: the rounding of a matrix
    product depends on where a row sits, and must not be what breaks a tie.
    """
    x = x - typical_row(x)
    norms = np.einsum("ij,ij->i", x, x)
    size = max(1, BLOCK_VALUES // len(x))
    for start in range(0, len(x), size):
        scale = norms[start : start + size, None] + norms
        block = scale - 2 * x[start : start + size] @ x.T
        block[block < 1e-14 * scale] = 0
        bits = block.view(np.uint64)  # keep 36 of the 52 binary places, about 11 digits
        bits += np.uint64(1 << 15)
        bits &= ~np.uint64((1 << 16) - 1)
        yield start, block


def squared_distance_triangle(x: Activations) -> Triangle:
    triangle = np.empty(len(x) * (len(x) - 1) // 2)
    rows = (row for _, block in squared_distances(x) for row in block)
    for (i, values), row in zip(triangle_rows(triangle, len(x)), rows, strict=True):
        values[:] = row[i + 1 :]
    return triangle


def distinct_directions(x: Activations) -> Activations:
    directions = unit_rows(x)
    if np.abs(directions - directions[0]).max() < ROUNDING:
        raise Undefined("all its rows point the same way, so their cosines tie")
    return directions


def unit_vector(values: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(values)
    if length == 0:
        raise Undefined("all its rows are equally far apart")
    values /= length
    return values


def standardised(triangle: Triangle, method: str) -> Triangle:
    """Ranked, unless for Pearson's correlation; then centred, and of length 1."""
    if np.ptp(triangle) <= 4 * ROUNDING * np.abs(triangle).max():
        raise Undefined("all its rows are equally far apart")
    values = triangle if method == "pearson" else ranks(triangle, ROUNDING)
    return unit_vector(values - values.mean())
