"""The backend for activations that are already computed."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens import pooling
from twinlens.lens.backends.base import Component, Edit, ModelBatch, ModelInfo, refuse_edit
from twinlens.lens.backends.device_arrays import (
    DeviceArray,
    left_on_device,
    pooled_rows,
    with_features_at,
)
from twinlens.lens.backends.padding import filler_mask
from twinlens.lens.classes import ClassNumbers, one_class_each
from twinlens.lens.components import LOGITS, Outputs, PairTable, Side, TableKind
from twinlens.lens.io import pair_tables
from twinlens.lens.io.captured import Captured
from twinlens.lens.io.features import (
    ALL,
    IDS,
    ColumnChoice,
    Table,
    choose_features,
    choose_predictions,
    table_of,
    table_of_words,
)
from twinlens.lens.io.ids import as_index
from twinlens.lens.io.numbers import to_numpy, to_real
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.lens.stats.devices import Array, Device
from twinlens.support.text import encodable

_VALUES_AT_ONCE = 2**22


class Arrays:
    """Named arrays, whose axes after the first are pooled or flattened into features.

    Its rows and classes are put in the other subjects' order before its `info` is read.
    """

    def __init__(
        self,
        name: str,
        named: Mapping[Any, Any],
        source: Source,
        notes: Notes,
        mask: np.ndarray | None = None,
        scored: np.ndarray | None = None,
        *,
        from_file: bool = False,
    ) -> None:
        if not named:
            raise InputError(f"{name} has no components. Give it at least one array.")
        self.captured = named if isinstance(named, Captured) else Captured()
        self.scored = self.captured.scored if scored is None else scored
        """The rows whose outputs count, if not all do."""
        self.arrays: dict[str, np.ndarray] = {}
        self._on_device: dict[str, DeviceArray] = {}
        """Those of `arrays` that only stand in for NumPy's, and copy what is asked of them."""
        self.indexes: dict[str, pd.Index] = {}
        self.orders: dict[str, np.ndarray] = {}
        """For an array whose rows are in another order, where each of the shared rows is."""
        self.columns: dict[str, np.ndarray] = {}
        """For an array of which only some columns count, or in another order: those."""
        self.column_names: set[str] = set()
        self._tables: dict[str, PairTable] = {}
        self._pool, self._notes = source.pool or "flatten", notes
        self._mask, self._from_file = mask, from_file
        self.reordered = False
        self._filler_masks: dict[str, np.ndarray] = {}
        self._name, self._classes = name, self.captured._classes
        self.declares_classes = self.captured._declares_classes
        self.outputs: Outputs = self.captured._outputs or source.outputs or "scores"
        if self._mask is not None and not self._mask.any(axis=1).all():
            raise InputError(f"A row of {name} is all padding. Remove it from every subject.")
        for key, value in named.items():
            self._add(Side(name, encodable(str(key))), value, source)
        if source.columns and IDS in source.columns.ignored:
            self.indexes.clear()
            notes.beside.clear()
        if LOGITS in self.arrays and self.arrays[LOGITS].ndim > 2:
            raise InputError(
                f"{name}/{LOGITS} has shape {self.arrays[LOGITS].shape}. Outputs must be "
                "rows × classes: reshape every component so that each prediction is a row."
            )
        if self._pool in ("positions", "words"):
            raise InputError(
                f"Saved arrays have one row for each example. To take {name} by position, reshape "
                "it so that each position is a row, and pass groups."
            )

    def _add(self, side: Side, value: Any, source: Source) -> None:
        key, choice = side.component, source.columns or ColumnChoice()
        if key == LOGITS and self.outputs == "classes":
            self._add_predictions(side, value, choice)
            return
        if isinstance(value, pd.DataFrame | pd.Series):
            table = table_of(pd.DataFrame(value), choice, side)
        else:
            if not source.kind:
                _check_stack(value, side)
            table = value if isinstance(value, Table) else Table(value)
            table = replace(table, values=self._opened(table.values, side, source))
        if not source.kind and table.index is not None and len(table.index) != len(table.values):
            raise InputError(
                f"{side} has not one row for each of the {len(table.index):,} ids. Match them."
            )
        if source.kind and key != LOGITS:
            self._add_tables(side, table, source.kind, choice)
            return
        if key in self._on_device:
            self._on_device[key] = with_features_at(self._on_device[key], source.feature_axis)
            self.arrays[key] = cast(np.ndarray, self._on_device[key])
        else:
            self.arrays[key] = pooling.with_features_at(table.values, source.feature_axis)
        if table.values.ndim > 2:
            shape = " × ".join(map(str, table.values.shape[1:]))
            self._notes.said.append(f"each row's {shape} taken by pool={self._pool!r}")
        if self._mask_of(key) is None and (found := filler_mask(self.arrays[key])):
            self._filler_masks[key], filler = found
            self._notes.said.append(f"without the padding, which is filled with {filler:g}")
        if self.captured.groups is None and key != LOGITS and ALL not in choice.features:
            with_ids = table.names is not None and len(table.names) == len(table.values) + 1
            pair_tables.ask_if_a_table(table.values[:, 1:] if with_ids else table.values, side)
        # Only a file or a data frame may hold ids or labels among its columns.
        plain = table.names is None and not choice.names and not self._from_file
        if plain or self.captured.groups is not None or (key == LOGITS and table.names is None):
            columns, index = None, table.index  # no column of these can be anything but a feature
        else:
            columns, index = choose_features(table, choice, side, self._notes)
            if choice.names:
                self.column_names |= {*table.column_names, *table.others, *table.lists}
        if columns is not None:
            self.columns[key] = columns
        if index is not None:
            self.indexes[key] = index
        if key == LOGITS and table.headed and self.outputs == "scores":
            self._classes = list(np.array(table.names, object)[self.columns.get(key, slice(None))])
        elif key == LOGITS and self.outputs == "scores" and columns is None:
            self._classes = self._classes or _classes_beside(table.values.shape, self._notes)

    def _opened(self, value: Any, side: Side, source: Source) -> np.ndarray:
        """An array stays on its device, unless it is a table or has columns to be picked out."""
        picked = source.columns is not None and source.columns.names
        if not source.kind and not picked and (there := left_on_device(value)) is not None:
            self._on_device[side.component] = there
            return cast(np.ndarray, there)
        return to_real(value, str(side))

    def _add_tables(self, side: Side, given: Table, kind: TableKind, choice: ColumnChoice) -> None:
        self.column_names |= {*given.column_names, *given.others}
        for own, table, ids in pair_tables.tables_in(given, kind, choice, side, self._notes):
            found = pair_tables.with_coordinates(table, kind, own)
            self._tables[own.component], self.arrays[own.component] = found
            self._notes.said.append(
                f"each component a table of {len(table):,} items, kind={kind!r}"
            )
            if ids is not None:
                self.indexes[own.component] = ids

    @cached_property
    def info(self) -> ModelInfo:
        widths = {key: self._take(key, np.arange(1)).shape[1] for key in self.arrays}
        return ModelInfo(
            components={key: Component(width) for key, width in widths.items()},
            outputs=self.outputs,
            classes=self._classes,
            declares_classes=self.declares_classes,
            tables=self._tables_in_order(),
            saved=True,
        )

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        refuse_edit(self._name, edit)
        keys = self.arrays if record is None else record
        return {key: self._take(key, self._own_rows(key, batch.examples)) for key in keys}

    def _own_rows(self, key: str, ids: np.ndarray) -> np.ndarray:
        return self.orders[key][ids] if key in self.orders else ids

    def _tables_in_order(self) -> dict[str, PairTable]:
        orders = {key: self.orders[key] for key in self._tables if key in self.orders}
        return self._tables | {
            key: replace(self._tables[key], values=self._tables[key].values[np.ix_(order, order)])
            for key, order in orders.items()
        }

    def device_of(self, component: str) -> Device | None:
        if component not in self._on_device:
            return None
        if self._pool == "flatten" and self._mask_of(component) is not None:
            return None  # only the host moves padding to the end
        return self._on_device[component].device

    def take_on_device(self, component: str, ids: np.ndarray) -> Array:
        rows = self._own_rows(component, ids)
        return pooled_rows(self._on_device[component], rows, self._pool, self._mask_of(component))

    def _mask_of(self, key: str) -> np.ndarray | None:
        """The mask, if it has this array's positions."""
        fits = self._mask is not None and self._mask.shape[1:] == self.arrays[key].shape[1:-1]
        return self._mask if fits else self._filler_masks.get(key)

    def _add_predictions(self, side: Side, value: Any, choice: ColumnChoice) -> None:
        """They may be words, and get their numbers once every subject is open."""
        if isinstance(value, pd.DataFrame | pd.Series):
            value = table_of_words(pd.DataFrame(value))
        table = value if isinstance(value, Table) else Table(value)
        value, index = table.values, table.index
        if table.names is not None:
            value, index = choose_predictions(table, choice, side, self._notes)
            self.column_names |= {*table.names, *table.others}
        self.arrays[LOGITS] = one_class_each(to_numpy(value, str(side)), str(side))
        if index is not None:
            self.indexes[LOGITS] = index

    def number_classes(self, numbers: ClassNumbers) -> None:
        if self.outputs == "classes" and LOGITS in self.arrays:
            self.arrays[LOGITS] = numbers.of(self.arrays[LOGITS], self._name)
            self._classes = numbers.names

    @property
    def class_count(self) -> int:
        shape = self.arrays[LOGITS].shape if LOGITS in self.arrays else (0, 0)
        return len(self.columns[LOGITS]) if LOGITS in self.columns else math.prod(shape[1:])

    @property
    def notes(self) -> Notes:
        return self._notes

    @property
    def classes(self) -> Sequence[str] | None:
        return self._classes

    def take_classes(self, columns: np.ndarray) -> None:
        assert self._classes is not None
        self._classes = [self._classes[column] for column in columns]
        self.columns[LOGITS] = self.columns[LOGITS][columns] if LOGITS in self.columns else columns

    def _take(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Positions are pooled a few examples at a time, since they can far outsize their rows."""
        step = max(1, _VALUES_AT_ONCE // math.prod(self.arrays[key].shape[1:]))
        if self.arrays[key].ndim <= 2 or self._pool == "flatten" or len(rows) <= step:
            return self._pooled(key, rows)
        pieces = np.split(rows, range(step, len(rows), step))
        return np.concatenate([self._pooled(key, some) for some in pieces])

    def _pooled(self, key: str, rows: np.ndarray) -> np.ndarray:
        whole = self.arrays[key]
        # `take` is much the quicker, but it would first copy an array that is laid out otherwise.
        plain = isinstance(whole, np.ndarray) and whole.flags.c_contiguous and whole.flags.aligned
        array = np.asarray(whole.take(rows, axis=0) if plain else whole[rows])
        if key in self.columns:
            array = array.take(self.columns[key], axis=1)
        if array.dtype.kind == "V":  # bfloat16 and the like
            array = array.astype(np.float32)
        real = None if (mask := self._mask_of(key)) is None else mask[rows]
        return pooling.to_rows(array[:, None] if array.ndim == 1 else array, self._pool, real)


def _classes_beside(shape: tuple[int, ...], notes: Notes) -> list[str] | None:
    """From a vector that was saved with the outputs, and has a name for each of their columns."""
    for key, x in notes.beside.items():
        if np.shape(x) == shape[1:] != shape[:1] and (names := as_index(x)).is_unique:
            notes.said.append(f"classes from {key!r}")
            notes.left_out.pop(key, None)
            return list(map(str, names))
    return None


def _check_stack(value: Any, side: Side) -> None:
    """A list of matrices may hold one for each example, each batch or each layer."""
    if isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) >= 2:
        raise InputError(
            f"{side} is a {type(value).__name__} of {len(value):,} arrays of shape "
            f"{tuple(value[0].shape)}, which can be read in several ways. If they are layers, pass "
            "dict(enumerate(them)); if batches, concatenate them; and if examples, stack them."
        )
