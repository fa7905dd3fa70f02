"""Tables of distances or inner products between items, and coordinates that stand in for them."""

import math

import numpy as np
import scipy

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.subjects import PairTable, Side, TableKind

MOST_ITEMS = 10_000
_ROUNDING = 1e-5
"""A table saved in float32, or with six digits, is exact to this share of its largest value."""


def is_stack(values: np.ndarray) -> bool:
    """Whether it holds several tables along its first axis, square or condensed."""
    several = values.ndim == 2 and 1 < values.shape[1] != len(values) and _items_in(values.shape[1])
    return values.ndim == 3 or bool(several and values.shape[1] > len(values) + 1)


def _items_in(pairs: int) -> int:
    """How many items have so many pairs; 0 if none do."""
    items = (1 + math.isqrt(1 + 8 * pairs)) // 2
    return items if items * (items - 1) == 2 * pairs else 0


def square_table(values: np.ndarray, kind: TableKind, side: Side) -> np.ndarray:
    condensed = kind == "distances" and values.size == len(values) and _items_in(values.size)
    items = condensed or len(values)
    if not (condensed or values.shape == (items, items)) or not 3 <= items <= MOST_ITEMS:
        forms = "a square table" + (" or SciPy's condensed vector" if kind == "distances" else "")
        raise InputError(
            f"{side} has shape {values.shape}, but kind={kind!r} takes {forms}, of 3 to "
            f"{MOST_ITEMS:,} items. In a file of several arrays, choose it with --layers."
        )
    table = np.array(values, np.float64)
    if condensed:
        table = scipy.spatial.distance.squareform(table.ravel(), checks=False)
    if len(bad := np.argwhere(~np.isfinite(table))):
        raise InputError(f"{side} has no value for items {bad[0, 0]} and {bad[0, 1]}. Fill it in.")
    if not _is_symmetric(table):
        raise InputError(
            f"{side} is not symmetric. Fill in both triangles, with the columns in the rows' order."
        )
    if kind == "distances" and not _has_zero_diagonal(table):
        raise InputError(
            f"The diagonal of {side} is not zero. If it holds similarities, pass kind='gram'."
        )
    return np.asarray((table + table.T) / 2)


def _is_symmetric(table: np.ndarray) -> bool:
    return bool(np.abs(table - table.T).max() <= _ROUNDING * np.abs(table).max())


def _has_zero_diagonal(table: np.ndarray) -> bool:
    return bool(np.abs(np.diag(table)).max() <= 100 * _ROUNDING * np.abs(table).max())


def with_coordinates(
    table: np.ndarray, kind: TableKind, side: Side
) -> tuple[PairTable, np.ndarray]:
    """By classical scaling, which drops whatever no Euclidean space can hold."""
    gram = table
    if kind == "distances":
        gram = table**2 / -2
        gram -= gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(gram)
    lost = -values[values < 0].sum() / max(np.abs(values).sum(), np.finfo(float).tiny)
    # Where negative eigenvalues are only rounding, positive ones of their size are too.
    noise = -3 * values[0] if -values[0] < 100 * _ROUNDING * values[-1] else 0
    kept = values > max(noise, 1e-13 * values[-1])
    doubt = ""
    if -values[0] > 10 * _ROUNDING * values[-1] or (kind == "distances" and table.min() < 0):
        doubt = f"{side} is not Euclidean, and is scored without that {lost:.1%} of its variance"
    coordinates = (
        vectors[:, kept] * np.sqrt(values[kept]) if kept.any() else np.zeros((len(gram), 1))
    )
    # Equal items must stay exactly equal, so that they tie.
    first = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return PairTable(kind, table, doubt), coordinates[first[1][first[2].ravel()]]


def warn_if_a_table(values: np.ndarray, side: Side, notes: Notes) -> None:
    if values.ndim != 2 or not 3 < len(values) == values.shape[1]:
        return
    some = np.arange(0, len(values), max(1, len(values) // 200))
    corner = np.asarray(values[np.ix_(some, some)], np.float64)
    if np.isfinite(corner).all() and np.triu(corner, 1).any() and _is_symmetric(corner):
        kind = "distances" if _has_zero_diagonal(corner) else "gram"
        text = (
            f"{side} is square and symmetric, as a table of distances or inner products is, but "
            f"was read as activations. If it is such a table, pass --kind {kind} (kind={kind!r})."
        )
        notes.warn("table", side, text)
