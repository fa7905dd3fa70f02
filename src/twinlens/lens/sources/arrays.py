"""Activations that are already computed, as a subject."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.sources import pair_tables, pooling
from twinlens.lens.sources.captured import Captured
from twinlens.lens.sources.classes import ClassNumbers, one_class_each
from twinlens.lens.sources.device_arrays import (
    DeviceArray,
    left_on_device,
    pooled_rows,
    with_features_at,
)
from twinlens.lens.sources.features import (
    ALL,
    IDS,
    ColumnChoice,
    Table,
    choose_features,
    choose_predictions,
    table_of,
    table_of_words,
)
from twinlens.lens.sources.ids import as_index
from twinlens.lens.sources.numbers import to_numpy, to_real
from twinlens.lens.sources.source import Source
from twinlens.lens.stats.devices import Array, Device
from twinlens.lens.subjects import (
    LOGITS,
    Batch,
    Inputs,
    PairTable,
    RowIndex,
    Side,
    Subject,
    TableKind,
)
from twinlens.support.text import encodable

_BATCH_ROWS = 4096
_VALUES_AT_ONCE = 2**22
_FILLERS = (-100.0, math.nan, 0.0)


class Arrays(Subject):
    """A subject made of named arrays. Axes after the first are flattened into features."""

    saved = True

    def __init__(
        self,
        name: str,
        named: Mapping[Any, Any],
        source: Source,
        notes: Notes,
        mask: np.ndarray | None = None,
        scored: np.ndarray | None = None,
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
        self._mask = mask
        self._filler_masks: dict[str, np.ndarray] = {}
        self._name, self._classes = name, self.captured._classes
        self.declares_classes = self.captured._declares_classes
        self.lacks_start_token = self.captured._lacks_start_token
        self.outputs = self.captured._outputs or source.outputs or "scores"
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
        if self._mask_of(key) is None and (found := _filler_mask(self.arrays[key])):
            self._filler_masks[key], filler = found
            self._notes.said.append(f"without the padding, which is filled with {filler:g}")
        if self.captured.groups is None and key != LOGITS and ALL not in choice.features:
            with_ids = table.names is not None and len(table.names) == len(table.values) + 1
            pair_tables.ask_if_a_table(table.values[:, 1:] if with_ids else table.values, side)
        if self.captured.groups is not None or (key == LOGITS and table.names is None):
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
    def tables(self) -> dict[str, PairTable]:
        """In the shared order, which is settled once every subject is open."""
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
        rows = self.orders[component][ids] if component in self.orders else ids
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

    @cached_property
    def widths(self) -> dict[str, int]:
        return {key: self._take(key, np.arange(1)).shape[1] for key in self.arrays}

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        return {key: self.take(key, batch.ids) for key in components}

    def take(self, component: str, ids: np.ndarray) -> np.ndarray:
        return self._take(
            component, self.orders[component][ids] if component in self.orders else ids
        )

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
            notes.left_out[:] = [each for each in notes.left_out if not each.startswith(repr(key))]
            return list(map(str, names))
    return None


def _array_in(value: Any) -> Any:
    return value.values if isinstance(value, Table) else value


def take_padding_mask(named: dict[str, Any], name: str, notes: Notes) -> Any:
    """Take out the array that says which positions of the others are real, if there is one."""
    shapes = {key: tuple(getattr(_array_in(x), "shape", ())) for key, x in named.items()}
    sequences = {shape[:2] for shape in shapes.values() if len(shape) == 3}
    if shapes.get("input_ids") in sequences:
        del named["input_ids"], shapes["input_ids"]
        notes.left_out.append("'input_ids'")
    for key in sorted(shapes, key=lambda key: key != "attention_mask"):
        if shapes[key] not in sequences:
            continue
        x = to_numpy(_array_in(named[key]), name)
        real = x != 0
        if key != "attention_mask":
            if not (np.isin(x, (0, 1)).all() and _ends_in_runs(real)):
                continue
            # Masks have either sense. The longest example has no padding, and so shows which.
            if real.all(axis=1).any() == (~real).all(axis=1).any():
                raise InputError(
                    f"{name}/{key} looks like a mask of padding. Call it attention_mask, with 1 "
                    "at each real position, or remove it."
                )
            real = real if real.all(axis=1).any() else ~real
        del named[key]
        notes.said.append(f"without the padding that {key} marks")
        return real
    return None


def _ends_in_runs(real: np.ndarray) -> bool:
    """Whether what is not real lies all at the ends of the rows, or all at their starts."""
    return bool((real[:, 1:] <= real[:, :-1]).all() or (real[:, 1:] >= real[:, :-1]).all())


def _filler_mask(x: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The real positions of examples × positions × features, if one value fills the others."""
    if x.ndim != 3 or min(x.shape[1:]) < 2:
        return None
    some = slice(min(32, x.shape[2]))
    ends = np.stack([x[:, 0, some], x[:, x.shape[1] - 1, some]], axis=1)
    pieces = np.array_split(np.arange(len(x)), min(len(x), 1 + x.size // _VALUES_AT_ONCE))
    for filler in _FILLERS:
        if _unfilled(ends, filler).all():
            continue
        real = np.concatenate([_unfilled(x[rows], filler) for rows in pieces])
        real[~real.any(axis=1)] = True  # a whole example of filler is the engine's to find
        # Units can be silent, and a picture's margins black: padding of 0 is all on one side.
        if not real.all() and (_ends_in_runs(real) or filler != 0):
            return real, filler
    return None


def _unfilled(x: np.ndarray, filler: float) -> np.ndarray:
    x = x.astype(np.float32) if x.dtype.kind == "V" else x
    return np.asarray(~(np.isnan(x) if math.isnan(filler) else x == filler).all(axis=2))


def _check_stack(value: Any, side: Side) -> None:
    """A list of matrices may hold one for each example, each batch or each layer."""
    if isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) >= 2:
        raise InputError(
            f"{side} is a {type(value).__name__} of {len(value):,} arrays of shape "
            f"{tuple(value[0].shape)}, which can be read in several ways. If they are layers, pass "
            "dict(enumerate(them)); if batches, concatenate them; and if examples, stack them."
        )


class ArrayInputs(Inputs):
    """The rows that several subjects' arrays share."""

    def __init__(self, index: RowIndex, names: "pd.Index[Any] | None") -> None:
        self._index, self._names = index, names

    @property
    def index(self) -> RowIndex:
        return self._index

    @property
    def rows(self) -> int:
        return len(self._index)

    @cached_property
    def groups(self) -> int:
        return int(self._index.groups.max()) + 1

    @property
    def labelled(self) -> bool:
        return self._index.labels is not None

    def describe(self, example: int) -> str:
        return f"row {example}" if self._names is None else str(self._names[example])

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        return (Batch(**vars(chunk)) for chunk in self._index.chunks(_BATCH_ROWS))
