"""Which of a table's columns are features.

A column of image numbers is far larger than any activation, and the same in both tables, so scoring
it makes unrelated layers look alike. So a column that may be no feature is asked about.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.io import ids
from twinlens.lens.io.numbers import to_real
from twinlens.lens.notes import Notes

ALL = "*"
"""As a feature column: every column of numbers that is given no other role."""
IDS = "ids"
"""As a column to ignore: the rows' ids, wherever they are kept."""

_SAMPLE_VALUES = 2**17
_FEWEST_ROWS = 20
_MOST_CHECKED = 20
_VERDICT = re.compile(r"(?i)(.*[\W_])?(conf(idence)?|score|prob(ability)?|entropy|loss|max)")
_LIKE_A_NUMBER = re.compile(r"\W{0,2}\d[\d.,\s]*\W{0,2}")


@dataclass(frozen=True)
class ColumnChoice:
    """What the user says of the columns, by name; or by number from 0, where they have none."""

    ids: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.ids, *self.ignored, *self.features)


@dataclass(frozen=True)
class Table:
    """An array with what its file or data frame says of it."""

    values: np.ndarray
    names: Sequence[str] | None = None
    """Of the columns of `values`. A plain array has none, and loses no column unasked."""
    headed: bool = False
    """Whether the names are the file's own, and not the columns' numbers."""
    others: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The columns that are not among `values`: text, or known to be no features."""
    index: "pd.Index[Any] | None" = None
    """The rows' ids, if they were declared."""
    lists: Sequence[str] = ()
    """The columns that held a list in each row, and are now several columns of `values`."""

    @cached_property
    def column_names(self) -> list[str]:
        count = self.values.shape[1] if self.values.ndim == 2 else 0
        return list(map(str, range(count)) if self.names is None else self.names)


def choose_features(
    table: Table, choice: ColumnChoice, side: Side, notes: Notes
) -> tuple[np.ndarray | None, "pd.Index[Any] | None"]:
    """The columns of the table's `values` that count, if not all do, and the rows' ids."""
    if table.values.ndim == 1 and ALL not in choice.features:
        _ask_if_classes(table.values, "", side)
    if table.values.ndim != 2:
        return None, table.index
    if table.names is None and not choice.names:  # without listing what may be a million columns
        _ask_about_columns(table, np.arange(table.values.shape[1]), choice, side)
        return None, table.index
    names = table.column_names
    if worded := [name for name in choice.features if name in table.others]:
        raise InputError(
            f"Column {worded[0]!r} of {side} is not numbers, so it cannot be a feature."
        )
    aside = {
        name: table.values[:, column]
        for column, name in enumerate(names)
        if name in (*choice.ids, *choice.ignored) or _holds_ids(table, column, choice)
    }
    kept = np.flatnonzero([name not in aside for name in names])
    if not len(kept):
        raise InputError(f"No column of {side} is a feature. Name them with --feature-column.")
    _ask_about_columns(table, kept, choice, side)
    for name, cells in table.others.items():
        if name not in choice.names and not ids.may_name_an_id(name) and _nearly_numbers(cells):
            raise InputError(
                f"Column {name!r} of {side} may be a feature, but {cells[0]!r} is not a plain "
                "number. Save it as one, or name the column with --id-column or --ignore-column."
            )

    index = _ids_beside({**table.others, **aside}, table, choice, notes)
    long = len(kept) == 1 and index is not None and index.nunique() <= len(index) / 2
    if long and not choice.features:
        raise InputError(
            f"{side} has one column of numbers, beside values that repeat. If those are predicted "
            "classes, pass --outputs classes. If it is a long table with a line for each unit, "
            "pivot it so that each example is a row. If neither, pass "
            f"--feature-column {shlex.quote(names[kept[0]])}."
        )
    return kept if aside else None, index


def choose_predictions(
    table: Table, choice: ColumnChoice, side: Side, notes: Notes
) -> tuple[np.ndarray, "pd.Index[Any] | None"]:
    """The column of predicted classes, in words or numbers, and the rows' ids."""
    columns = {**table.others, **dict(zip(table.column_names, table.values.T, strict=True))}
    found = [name for name in columns if name not in (*choice.ids, *choice.ignored)]
    if len(found) > 1:
        found = [name for name in found if name in choice.features] or [
            name for name in found if not pd.Index(columns[name]).is_unique
        ]
    if len(found) != 1:
        raise InputError(
            f"Which column of {side} holds the predicted class? Pass --feature-column "
            f"(feature_column=): {listing(columns, 10)}. For a score for each class, leave out "
            "outputs='classes'."
        )
    predictions = np.asarray(columns.pop(found[0]))
    if (absent := pd.isna(predictions)).any():
        raise InputError(f"Row {absent.argmax()} of {side} has no class. Fill it in.")
    unique = {name: x for name, x in columns.items() if pd.Index(x).is_unique or name in choice.ids}
    return predictions, _ids_beside(unique, table, choice, notes)


def _nearly_numbers(cells: Sequence[Any]) -> bool:
    first = [cell for cell in cells[:1000] if isinstance(cell, str) and cell]
    some = list(filter(_LIKE_A_NUMBER.fullmatch, first))
    return 2 * len(some) > len(first) and not all(map(str.isdecimal, some))


def _is_whole(values: np.ndarray) -> Any:
    return (values == np.round(values)).all(axis=0)


def _holds_ids(table: Table, column: int, choice: ColumnChoice) -> bool:
    """Whole numbers that are named as ids, or that come first and number the rows."""
    name = table.column_names[column]
    if table.names is None or len(table.names) == 1 or name in choice.features:
        return False
    if column and not ids.may_name_an_id(name):
        return False
    values = np.sort(np.asarray(table.values[:, column], np.float64))
    counting = values[0] in (0, 1) and (np.diff(values) == 1).all()
    distinct = ids.may_name_an_id(name) and np.diff(values).all()
    return bool(_is_whole(values) and (ids.names_an_id(name) or distinct or counting))


def _ask_about_columns(table: Table, kept: np.ndarray, choice: ColumnChoice, side: Side) -> None:
    if ALL in choice.features:
        return
    if len(kept) == 1:
        if (name := table.column_names[kept[0]]) not in choice.features:
            _ask_if_classes(table.values[:1000, int(kept[0])], name, side)
        return
    signs: dict[str, str] = {}
    for column, sign in _signs(table, kept, side):
        if table.column_names[column] not in choice.features:
            signs.setdefault(table.column_names[column], sign)
    if signs:
        first, *others = signs
        name, flag = repr(first) if table.headed else f"{first} (from 0)", shlex.quote(first)
        raise InputError(
            f"Column {name} of {side} {signs[first]}, so it may not be a feature, and scoring it "
            f"could make unrelated layers look alike. Pass --ignore-column {flag}, --id-column "
            f"{flag} or --feature-column {flag} (ignore_column= and so on, in twinlens.subject). "
            + (f"Likewise: {listing(others)}. " if others else "")
            + f"--feature-column '{ALL}' scores them all."
        )


def _ask_if_classes(column: np.ndarray, name: str, side: Side) -> None:
    some = np.asarray(column[:1000], np.float64)
    few = len(some) >= _FEWEST_ROWS and 1 < len(np.unique(some)) <= len(some) / 2
    if _is_whole(some) and (few or ids.names_a_label(name)):
        raise InputError(
            f"{side} is one column of whole numbers. If they are predicted classes, pass --outputs "
            f"classes (outputs='classes' in twinlens.subject); if a unit's activations, "
            f"--feature-column '{ALL}'."
        )


def _signs(table: Table, kept: np.ndarray, side: Side) -> Iterator[tuple[int, str]]:
    """The columns that are unlike the rest, each with how. They are found on a sample of rows."""
    values = table.values
    if table.names is None and len(values) < _FEWEST_ROWS:
        return
    count = min(len(values), max(32, _SAMPLE_VALUES // values.shape[1]), 1024)
    rows = np.sort(np.random.default_rng(0).choice(len(values), count, replace=False))
    sample = np.asarray(values[rows], np.float64)[:, kept]
    varies, whole = (sample != sample[0]).any(axis=0), _is_whole(sample)

    # A unit that seldom fires is whole by chance, and a large one for lack of digits.
    suspect = whole & varies & ((sample != 0).mean(axis=0) > 0.05) & ~whole.all()
    if table.names is None and suspect.any():
        suspect &= np.abs(sample).max(axis=0) < 2.0 ** (_significant_bits(sample) - 1)
    for column in kept[suspect][: _MOST_CHECKED if table.names is None else None]:
        if _is_whole(np.asarray(values[:, int(column)], np.float64)):
            yield column, "holds only whole numbers, beside measured ones"

    never_falls, rises = sample[1:] >= sample[:-1], sample[1:] > sample[:-1]
    rising = kept[never_falls.all(axis=0) & (rises.mean(axis=0) > 0.5)]
    if count >= _FEWEST_ROWS and len(rising) <= max(1, len(kept) // 4):
        yield from ((column, "only ever rises, as a time does") for column in rising)

    if whole.all() and table.names is not None:  # among counts, ids and labels stand at an end
        for end, neighbour in ((0, 1), (-1, -2)):
            usual = len(np.unique(sample[:, neighbour])) < count / 2
            if usual and len(np.unique(sample[:, end])) == count:
                yield kept[end], "never repeats"
            elif ids.names_a_label(table.names[kept[end]]):
                yield kept[end], "is named like a label"

    if table.names is not None:
        names = {column: table.names[column].removesuffix("]") for column in kept[varies]}
        worded = [column for column, name in names.items() if not name[-1:].isdecimal()]
        for column in worded:
            if len(names) - len(worded) >= max(2, len(worded)):
                yield column, "is named unlike the numbered ones"
            elif side.component == LOGITS and _VERDICT.fullmatch(names[column]):
                yield column, "is named like no class"


def _significant_bits(sample: np.ndarray) -> int:
    """Of the coarsest type that holds these values, from bfloat16 to float64."""
    fractions = np.frexp(sample[np.isfinite(sample)])[0]
    return next(bits for bits in (8, 11, 24, 53) if _is_whole(fractions * 2.0**bits))


def _ids_beside(
    columns: Mapping[str, Any], table: Table, choice: ColumnChoice, notes: Notes
) -> "pd.Index[Any] | None":
    """The rows' ids, given the columns that are not scored. The rest of those are left out."""
    used, index = [name for name in choice.ids if name in columns], table.index
    if IDS in choice.ignored:
        used, index = [], None
    elif not used and (index is None or ids.counts_up(index)):
        used = _likely_ids({name: x for name, x in columns.items() if name not in choice.ignored})
    if used:
        index = _joined([ids.as_index(columns[name]) for name in used])
        notes.said.append(f"ids from column {' and '.join(map(repr, used))}")
    elif table.names is not None and index is not None and not isinstance(index, pd.RangeIndex):
        notes.said.append("ids from its index")
    notes.left_out |= {name: f"column {name!r}" for name in columns if name not in used}
    notes.beside |= {name: x for name, x in columns.items() if name not in used}
    return index


def _likely_ids(columns: Mapping[str, Any]) -> list[str]:
    """One column that never repeats, or else all that are named as ids. Row numbers say least."""
    indexes = {name: ids.as_index(cells) for name, cells in columns.items() if len(cells)}
    telling = [name for name, index in indexes.items() if not ids.counts_up(index)]
    telling.sort(key=lambda name: (indexes[name].dtype.kind == "i", not ids.may_name_an_id(name)))
    unique = [name for name in telling if indexes[name].is_unique]
    named = [name for name in telling if ids.may_name_an_id(name)]
    return (
        unique[:1] or named or [name for name in indexes if name not in telling][:1] or telling[:1]
    )


def _joined(levels: Sequence["pd.Index[Any]"]) -> "pd.Index[Any]":
    rows = zip(*levels, strict=True)
    return pd.Index(["/".join(map(str, row)) for row in rows]) if levels[1:] else levels[0]


def table_of(frame: pd.DataFrame, choice: ColumnChoice, side: Side) -> Table:
    names, aside = list(map(str, frame.columns)), (*choice.ids, *choice.ignored)
    others = {name: list(frame.iloc[:, c]) for c, name in enumerate(names) if name in aside}
    kept = [column for column, name in enumerate(names) if name not in aside]
    values = to_real(frame.iloc[:, kept] if others else frame, str(side))
    headed = all(isinstance(name, str) for name in frame.columns)
    return Table(values, [names[column] for column in kept], headed, others, _index_of(frame))


def table_of_words(frame: pd.DataFrame) -> Table:
    """With no column taken for numbers."""
    others = {str(name): list(column) for name, column in frame.items()}
    return Table(np.empty((len(frame), 0)), [], others=others, index=_index_of(frame))


def _index_of(frame: pd.DataFrame) -> "pd.Index[Any]":
    return _joined([frame.index.get_level_values(level) for level in range(frame.index.nlevels)])
