"""One value for each pair of rows, laid out as SciPy's condensed vector."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

Triangle = Float[np.ndarray, " pair"]
"""A value for each pair of rows i < j, ordered by i and then by j."""


def triangle_rows(triangle: Triangle, n: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each row i, and a writable view of its values with the rows after it."""
    start = 0
    for i in range(n):
        yield i, triangle[start : (start := start + n - 1 - i)]


def pair_places(order: np.ndarray) -> np.ndarray:
    """Where in a triangle each pair of the reordered rows is."""
    n = len(order)
    starts = np.arange(n) * (2 * n - np.arange(n) - 3) // 2 - 1
    places = np.empty(n * (n - 1) // 2, np.int64)
    for i, own in triangle_rows(places, n):
        own[:] = starts[np.minimum(order[i], order[i + 1 :])] + np.maximum(order[i], order[i + 1 :])
    return places


def reordered(pairs: np.ndarray, order: np.ndarray) -> np.ndarray:
    """A triangle for the rows in another order, with the diagonal that may follow it."""
    places = pair_places(order)
    diagonal = pairs[len(places) :]
    return np.concatenate([pairs[places], diagonal[order] if len(diagonal) else diagonal])
