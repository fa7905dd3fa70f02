"""Tables of distances or inner products between items, and coordinates that stand in for them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from twinlens.errors import InputError
from twinlens.lens.components import UNNAMED, PairTable, Side, TableKind, only_numbered
from twinlens.lens.io.features import ALL, ColumnChoice, Table, choose_features
from twinlens.lens.io.ids import as_index, counts_up, items_in
from twinlens.lens.notes import Notes

MOST_ITEMS = 10_000
_FEWEST_CONDENSED = 8
_ROUNDING = 1e-5
"""A table saved in float32, or with six digits, is exact to this share of its largest value."""


def tables_in(
    given: Table, kind: TableKind, choice: ColumnChoice, side: Side, notes: Notes
) -> Iterator[tuple[Side, np.ndarray, "pd.Index[Any] | None"]]:
    """Each square table that an array holds, with its items' ids."""
    values, ids = given.values, given.index
    if (stack := _as_stack(values, kind)) is not None:
        stem = "" if side.component in (UNNAMED, "") else f"{side.component}."
        for number, own in enumerate(stack):
            part = Table(own, index=ids if given.names is None else None)
            yield from tables_in(part, kind, choice, Side(side.subject, f"{stem}{number}"), notes)
        return
    headings = given.column_names[-len(values) :]
    if given.names is not None and (given.others or values.shape[1] != len(values)):
        # Every column of a square table is an item's, whatever it looks like.
        choice = replace(choice, features=tuple(set(headings) - set(choice.names)))
        columns, ids = choose_features(given, choice, side, notes)
        values = values if columns is None else values[:, columns]
    table = _square(values, kind, side, notes)
    named_columns = given.headed and values.shape == table.shape and not only_numbered(headings)
    if named_columns and (ids is None or counts_up(ids)):
        ids = as_index(headings)
    yield side, table, ids if ids is not None and len(ids) == len(table) else None


def _as_stack(values: np.ndarray, kind: TableKind) -> np.ndarray | None:
    """If it holds several tables, square or condensed: those, along the first axis."""
    if values.ndim == 3:
        last = values.shape[0] == values.shape[1] and not _is_symmetric(values[0])
        return np.moveaxis(values, -1, 0) if last else values
    if kind == "distances" and values.ndim == 2:
        for own in (values, values.T):
            if 1 < len(own) < own.shape[1] - 1 and items_in(own.shape[1]):
                return own
    return None


def _square(values: np.ndarray, kind: TableKind, side: Side, notes: Notes) -> np.ndarray:
    condensed = kind == "distances" and values.size == len(values) and items_in(values.size)
    items = condensed or len(values)
    if not (condensed or values.shape == (items, items)) or not 3 <= items <= MOST_ITEMS:
        forms = "a square table" + (" or SciPy's condensed vector" if kind == "distances" else "")
        raise InputError(
            f"{side} has shape {values.shape}, but kind={kind!r} takes {forms}, of 3 to "
            f"{MOST_ITEMS:,} items. Of several arrays in a file, choose with --layers."
        )
    table = np.array(values, np.float64)
    if condensed:
        table = scipy.spatial.distance.squareform(table.ravel(), checks=False)
    if kind == "distances" and np.isnan(np.diag(table)).all():
        np.fill_diagonal(table, 0)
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
    if kind == "gram" and _has_zero_diagonal(table):
        raise InputError(f"The diagonal of {side} is zero. For distances, pass kind='distances'.")
    if kind == "distances" and table.min() < -100 * _ROUNDING * table.max():
        notes.said.append("negative distances kept, as cross-validated ones have")
    return np.asarray((table + table.T) / 2)


def _is_symmetric(table: np.ndarray) -> bool:
    if table.shape != table.T.shape:
        return False
    table = np.nan_to_num(np.asarray(table, np.float64))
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
    caveat = ""
    if -values[0] > 10 * _ROUNDING * values[-1] or (kind == "distances" and table.min() < 0):
        caveat = f"{side} is not Euclidean, and is scored without that {lost:.1%} of its variance"
    coordinates = (
        vectors[:, kept] * np.sqrt(values[kept]) if kept.any() else np.zeros((len(gram), 1))
    )
    # Equal items must stay exactly equal, so that they tie.
    first = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return PairTable(kind, table, caveat), coordinates[first[1][first[2].ravel()]]


def ask_if_a_table(values: np.ndarray, side: Side) -> None:
    """For an array that came without a `kind`."""
    if kind := _likely_kind(values):
        raise InputError(
            f"{side} looks like a table of {'inner products' if kind == 'gram' else kind} between "
            f"items. If it is one, pass --kind {kind} (kind={kind!r}). If it holds activations, "
            f"pass --feature-column '{ALL}' (feature_column='{ALL}')."
        )


def _likely_kind(values: np.ndarray) -> TableKind | None:
    """Square and symmetric; or one positive measurement for each pair of some items."""
    if values.size == len(values) and items_in(len(values)) >= _FEWEST_CONDENSED:
        some = np.asarray(values[:1000], np.float64)
        return "distances" if (some >= 0).all() and (some != np.round(some)).any() else None
    if values.ndim == 3 and values.shape[1] == values.shape[2]:  # the first of a stack
        values = values[0]
    elif values.ndim == 3 and values.shape[0] == values.shape[1]:
        values = values[..., 0]
    if values.ndim != 2 or not 3 < len(values) == values.shape[1]:
        return None
    step = max(1, len(values) // 200)
    corner = np.asarray(values[::step][:, ::step], np.float64)
    varies = np.isfinite(above := corner[np.triu_indices(len(corner), 1)]).all() and np.ptp(above)
    if not (varies and _is_symmetric(corner)):
        return None
    return "distances" if _has_zero_diagonal(np.nan_to_num(corner)) else "gram"
