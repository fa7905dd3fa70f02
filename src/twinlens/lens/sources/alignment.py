"""Making sure that row i is the same input in every array, label and group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.backends.arrays import Arrays
from twinlens.lens.classes import ClassNumbers
from twinlens.lens.components import LOGITS, NO_LABEL, Side
from twinlens.lens.io.captured import SCORED, Captured
from twinlens.lens.io.columns import read_column
from twinlens.lens.io.features import IDS
from twinlens.lens.io.ids import counts_up
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.notes import InputWarning, Notes
from twinlens.lens.row_index import Batch, Inputs, RowIndex
from twinlens.lens.source import Shared
from twinlens.support.text import TextFile

_BATCH_ROWS = 4096
_BY_POSITION = (
    f"the rows are in one order, pass --ignore-column {IDS} (ignore_column={IDS!r} in "
    "twinlens.subject)."
)


def align(subjects: Mapping[str, Arrays], shared: Shared) -> "ArrayInputs":
    """The shared rows, with every table put in the order of the first that has ids."""
    rows, order = _row_count(subjects), Order()
    for name, subject in subjects.items():
        for key, own in subject.indexes.items():
            if (places := order.places(own, str(Side(name, key)))) is not None:
                subject.orders[key] = places
                subject.notes.said.append(f"rows put in the order of {order.source}, by id")
    moved = any(subject.orders for subject in subjects.values())
    plain = [
        str(Side(name, key))
        for name, subject in subjects.items()
        for key in subject.arrays
        if key not in subject.indexes and (moved or not subject.indexes)
    ]
    if order.ids is not None and not counts_up(order.ids) and (without := plain + order.numbered):
        raise InputError(
            f"{order.source} has ids, such as {str(order.ids[0])!r}, but {without[0]} has none, so "
            f"their rows may be in different orders. Give both the ids; or if {_BY_POSITION}"
        )
    if order.ids is None or counts_up(order.ids):
        _ask_if_shuffled(subjects, rows)

    known = _captured_rows(subjects)
    classes = ClassNumbers(subjects.values())
    for subject in subjects.values():
        subject.number_classes(classes)
    labels = known.labels if shared.labels is None else shared.labels
    groups = known.groups if shared.groups is None else shared.groups
    columns = Columns(rows, order, need_ids=moved)
    of_tokens = shared.labels is None and labels is not None and NO_LABEL in labels
    labels = labels if of_tokens else columns.labels(labels, classes)
    numbers = columns.groups(groups)
    ids = np.arange(rows, dtype=np.int32 if rows < 2**30 else np.int64)
    groups = ids if numbers is None else numbers
    index = RowIndex(ids, groups, labels, _scored(subjects, rows), positions=known._positions)
    classes.check_shared(subjects)
    next(iter(subjects.values())).notes.said.extend(order.notes.said)
    return ArrayInputs(index, order.ids, columns)


def _ask_if_shuffled(subjects: Mapping[str, Arrays], rows: int) -> None:
    """Labels or names that two subjects both have, in orders that agree hardly more than chance."""
    first: dict[str, tuple[str, np.ndarray]] = {}
    for name, subject in subjects.items():
        for key, cells in subject.notes.beside.items():
            if subject.orders or np.shape(cells) not in ((rows,), (rows, 1)):
                continue
            own = np.ravel(cells)
            other, theirs = first.setdefault(key, (name, own))
            x, y = pd.factorize(np.hstack([own, theirs]), use_na_sentinel=False)[0].reshape(2, -1)
            counts = np.bincount(x)
            chance = np.square(counts / rows).sum()
            if np.array_equal(counts, np.bincount(y)) and np.mean(x == y) < (1 + chance) / 2:
                raise InputError(
                    f"{other} and {name} have the same values of {key!r} in different orders, so "
                    f"their rows may be too. Give both ids that never repeat; or if {_BY_POSITION}"
                )


def _captured_rows(subjects: Mapping[str, Arrays]) -> Captured:
    captures = {name: s.captured for name, s in subjects.items() if s.captured.groups is not None}
    first, known = next(iter(captures.items()), ("", Captured()))
    for name, other in captures.items():
        both = known.labels is not None and other.labels is not None
        fields = ("groups", "_shuffle", *["labels"] * both)
        if not all(np.array_equal(getattr(known, f), getattr(other, f)) for f in fields):
            raise InputError(
                f"{first} and {name} were captured on different inputs, or on "
                "different shuffles of them. Use the same ones, in one order."
            )
    return known


def _scored(subjects: Mapping[str, Arrays], rows: int) -> np.ndarray | None:
    """The rows whose outputs count in every subject."""
    marks = []
    for name, subject in subjects.items():
        if subject.scored is None or LOGITS not in subject.arrays:
            continue
        if len(subject.scored) != rows:
            raise InputError(f"{name}/{SCORED} has not one value for each of the {rows:,} rows.")
        marks.append(subject.scored[subject.orders.get(LOGITS, slice(None))])
    return np.logical_and.reduce(marks) if marks else None


def _row_count(subjects: Mapping[str, Arrays]) -> int:
    (first, shape), *others = (
        (str(Side(name, key)), array.shape)
        for name, subject in subjects.items()
        for key, array in subject.arrays.items()
    )
    for other, other_shape in others:
        if other_shape[0] != shape[0]:
            turned = shape[0] in other_shape[1:] or other_shape[0] in shape[1:]
            raise InputError(
                f"{first} has shape {shape} but {other} has shape {other_shape}, so their numbers "
                "of rows differ. Rows are examples: "
                + (
                    "transpose the one that has them in columns."
                    if turned
                    else "use the same ones."
                )
            )
    return int(shape[0])


class Order:
    """The ids of the first table that has any, to which the others are matched."""

    def __init__(self, ids: "pd.Index[Any] | None" = None, source: str = "") -> None:
        self.ids, self.source = ids, source
        self.numbered: list[str] = []
        """The tables that only number their rows, and so were matched by position."""
        self.notes = Notes()

    def places(self, index: "pd.Index[Any]", name: str) -> np.ndarray | None:
        """Where each shared row is in a table with this index; None if it is in the same place."""
        if self.ids is None:
            self.ids, self.source = index, name
        ours, theirs, both = self.ids.astype(str), index.astype(str), f"{name} and {self.source}"
        if ours.equals(theirs):
            return None
        if ours.is_unique and theirs.is_unique and (found := theirs.get_indexer(ours)).min() >= 0:
            return np.asarray(found)
        if counts_up(index):
            self.numbered.append(name)
        elif counts_up(self.ids):
            self.numbered.append(self.source)
            self.ids, self.source = index, name
        else:
            raise InputError(
                f"{both} have different ids, so their rows may be different inputs. Give them the "
                f"same ids; or if {_BY_POSITION}"
            )
        return None

    def warnings_beside(self, *, unidentified: bool) -> list[InputWarning]:
        """All the warnings, given whether anything without ids shares these rows."""
        ids = self.ids if self.ids is not None and self.ids.dtype.kind in "iu" else pd.RangeIndex(0)
        if unidentified and not counts_up(ids) and counts_up(ids.sort_values()):
            raise InputError(
                f"The ids of {self.source} are shuffled row numbers, but the rows have no ids. "
                "Sort by id if the rows are in their first order, or else leave the ids out."
            )
        return self.notes.warnings


@dataclass(frozen=True)
class Columns:
    """Reads what is given for each example, from arrays or files, into the shared order."""

    rows: int
    order: Order
    need_ids: bool = False
    """Whether the subjects list their rows in different orders."""
    kept: np.ndarray | None = None
    """The rows that are examples, if some were empty. An array may have values for these alone."""
    may_lack: bool = False
    """Whether a value may be missing."""

    def takes(self, count: int) -> bool:
        """Whether an array of so many values has one for each example."""
        return count == self.rows or (self.kept is not None and count == len(self.kept))

    def groups(self, given: Any) -> np.ndarray | None:
        if given is None:
            return None
        numbers = pd.factorize(self.column(given, "groups"))[0]
        if isinstance(given, TextFile) and numbers.max() + 1 == len(numbers):
            raise InputError(
                f"No two lines of {given} are the same, so it makes no groups. If it holds ids "
                "too, put a comma between each id and its group. If not, leave out --groups."
            )
        return numbers

    def labels(self, given: Any, classes: ClassNumbers) -> np.ndarray | None:
        return None if given is None else classes.of(self.column(given, "labels"), "labels")

    def column(self, values: Any, name: str) -> np.ndarray:
        rows = self.rows
        if isinstance(values, TextFile):
            file, values = values, read_column(values, rows, self.order.notes)
            self._refuse_doubtful_header(file, values)
        array = to_numpy(values, name)
        if self.kept is not None and array.shape[:1] == self.kept.shape:
            return replace(self, rows=len(self.kept), kept=None).column(values, name)
        if array.shape not in ((rows,), (rows, 1)):
            raise InputError(f"{name} has shape {array.shape}. Give one for each of {rows:,} rows.")
        indexed = isinstance(values, pd.Series | pd.DataFrame)
        if indexed and (places := self.order.places(values.index, name)) is not None:
            array = array[places]
            self.order.notes.said.append(f"{name} matched by id")
        if self.need_ids and (not indexed or name in self.order.numbered):
            raise InputError(
                f"The subjects list their rows in different orders, and {name} has no ids to say "
                "which it follows. Give it the ids, as a first column or an index."
            )
        kept = np.arange(rows) if self.kept is None else self.kept
        array = array.ravel()[kept]
        if not self.may_lack and (absent := pd.isna(array)).any():
            raise InputError(f"Row {kept[absent.argmax()]} of {name} is missing. Fill it in.")
        return array

    def _refuse_doubtful_header(self, file: TextFile, values: Any) -> None:
        """A header can make up the count in a file that has no line for an empty row."""
        if self.kept is None or pd.api.types.is_numeric_dtype(values):
            return
        try:
            read_column(file, len(self.kept), Notes())
        except InputError:
            return
        raise InputError(
            f"The first line of {file} may be a header. Give it a header, and then a value for "
            f"each of {self.rows:,} rows, those whose input is empty included."
        )


class ArrayInputs(Inputs):
    """The rows that several subjects' arrays share."""

    def __init__(self, index: RowIndex, names: "pd.Index[Any] | None", columns: Columns) -> None:
        self._index, self._names, self.columns = index, names, columns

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
    def example_count(self) -> int:
        return self.rows

    @property
    def labelled(self) -> bool:
        return self._index.labels is not None

    def describe(self, example: int) -> str:
        return f"row {example}" if self._names is None else str(self._names[example])

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        return (Batch(**vars(chunk)) for chunk in self._index.chunks(_BATCH_ROWS))
