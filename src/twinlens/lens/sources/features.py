"""Which of a table's columns are features.

A column of image numbers is far larger than any activation, and the same in both tables, so scoring
it makes unrelated layers look alike. So whole numbers beside measured ones never pass in silence.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.sources import ids
from twinlens.lens.sources.numbers import to_real
from twinlens.lens.subjects import LOGITS, Side

_SAMPLE_VALUES = 2**20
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
    """Of the columns of `values`. A plain array has none, and no column of it is second-guessed."""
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


class Features(NamedTuple):
    columns: np.ndarray | None
    """Those of the table's `values`, if not all."""
    ids: "pd.Index[Any] | None"


def choose_features(table: Table, choice: ColumnChoice, side: Side, notes: Notes) -> Features:
    if table.values.ndim != 2:
        return Features(None, table.index)
    if table.names is None and not choice.names and _all_measured(table.values):
        return Features(None, table.index)  # without listing what may be a million columns
    names = table.column_names
    if worded := [name for name in choice.features if name in table.others]:
        raise InputError(
            f"Column {worded[0]!r} of {side} is not numbers, so it cannot be a feature."
        )
    roles = _roles(table, choice, side, notes)
    aside: dict[str, Any] = {
        names[c]: table.values[:, c] for c, role in sorted(roles.items()) if role == "id"
    }
    kept = [column for column in range(len(names)) if column not in roles]
    if not kept:
        raise InputError(f"No column of {side} is a feature. Name them with --feature-column.")

    candidates: dict[str, Any] = {
        name: x
        for name, x in (dict(table.others) | aside).items()
        if len(x) and name not in choice.ignored
    }
    used, index = _ids(candidates, table.index, choice)
    if used:
        notes.said.append(f"ids from column {' and '.join(map(repr, used))}")
    elif table.names is not None and index is not None and not isinstance(index, pd.RangeIndex):
        notes.said.append("ids from its index")
    if len(kept) == 1 and index is not None and index.nunique() <= len(index) / 2:
        text = (
            f"{side} has one feature, and each of its ids is repeated. If it is a long table with "
            "a line for each unit, pivot it so that each example is a row."
        )
        notes.warn("layout", side, text)
    for name in (*table.others, *(names[column] for column in sorted(roles))):
        if name not in used:
            notes.left_out.append(f"column {name!r}")
    for name, cells in table.others.items():
        if name not in choice.names and not ids.may_name_an_id(name) and _nearly_numbers(cells):
            text = (
                f"Column {name!r} of {side} is not scored, since {cells[0]!r} is not a plain "
                "number. Save it as one, or confirm with --id-column or --ignore-column."
            )
            notes.warn("left out", f"{name!r} of {side}", text)
    return Features(np.array(kept) if roles else None, index)


def _all_measured(values: np.ndarray) -> bool:
    """Whether some rows already show that no column is whole numbers, or only rises."""
    some = np.asarray(values[:: max(1, len(values) // 16)], np.float64)
    whole = (some == np.round(some)).all(axis=0) & (np.ptp(some, axis=0) > 0)
    return not (whole | (np.diff(some, axis=0) > 0).all(axis=0)).any()


def _nearly_numbers(cells: Sequence[Any]) -> bool:
    some = [cell for cell in cells[:20] if isinstance(cell, str) and _LIKE_A_NUMBER.fullmatch(cell)]
    return 2 * len(some) > len(cells[:20]) and not all(map(str.isdecimal, some))


def _roles(table: Table, choice: ColumnChoice, side: Side, notes: Notes) -> dict[int, str]:
    """The columns that are no features: each an `id`, or else only to be `left out`."""
    names, values = table.column_names, table.values
    told = dict.fromkeys(choice.ids, "id") | dict.fromkeys(choice.ignored, "left out")
    roles = {c: told[name] for c, name in enumerate(names) if name in told}
    rows = max(64, min(4096, _SAMPLE_VALUES // len(names)))
    sample = np.asarray(values[:: max(1, len(values) // rows)], np.float64)
    if values.dtype.itemsize <= 2 and values.dtype.kind not in "iu":
        return roles  # at half precision, any large activation is a whole number
    whole = (sample == np.round(sample)).all(axis=0)
    measured = bool(np.delete(~whole, list(roles)).any())

    for column in np.flatnonzero(whole).tolist():
        name = names[column]
        if column in roles or name in choice.features:
            continue
        own = f"{name} (counting from 0)" if name.isdecimal() and not table.headed else repr(name)
        said = f"Column {own} of {side} holds only whole numbers"
        about, flag = f"{name!r} of {side}", shlex.quote(name)
        role, caveat = "", ""
        if table.names is not None and len(names) > len(roles) + 1:
            role, caveat = _guess(table, column, sample, measured=measured)
        if role:
            roles[column] = role
        if role and caveat:
            text = (
                f"{said} and {caveat}, so it was left out. Confirm that with --id-column or "
                f"--ignore-column {flag}, or score it with --feature-column {flag}."
            )
            notes.warn("left out", about, text)
        elif not role and measured and np.ptp(sample[:, column]) > 0:
            text = (
                f"{said}, beside measured ones, and was scored. If it is an id or a label, it "
                f"makes unrelated layers look alike: pass --id-column or --ignore-column {flag}. "
                f"If it is a count, confirm that with --feature-column {flag}."
            )
            notes.warn("whole numbers", about, text)

    for column, sign in _odd_ones(table, sample, whole & measured, side):
        if column not in roles and names[column] not in choice.features:
            text = (
                f"Column {names[column]!r} of {side} {sign}, and was scored. Name it with "
                "--id-column, --ignore-column or --feature-column."
            )
            notes.warn("whole numbers", f"{names[column]!r} of {side}", text)
    return roles


def _odd_ones(
    table: Table, sample: np.ndarray, judged: np.ndarray, side: Side
) -> Iterator[tuple[int, str]]:
    """Other columns that may be no features, each with the sign of that."""
    names, open_to_caveat = table.column_names, ~judged & (np.ptp(sample, axis=0) > 0)
    rising = (np.diff(sample, axis=0) > 0).all(axis=0)
    if len(sample) > 20 and not rising.all():
        for column in np.flatnonzero(rising & open_to_caveat).tolist():
            yield column, "only ever rises, as a time does"
    worded = [c for c, name in enumerate(names) if not name.removesuffix("]")[-1:].isdecimal()]
    numbered = len(names) - len(worded) >= max(2, len(worded))
    few_classes = side.component == LOGITS and len(names) < 100
    for column in worded:
        if open_to_caveat[column] and numbered:
            yield column, "is named unlike the numbered ones"
        elif open_to_caveat[column] and few_classes and ids.names_a_verdict(names[column]):
            yield column, "is named like no class"


def _guess(table: Table, column: int, sample: np.ndarray, *, measured: bool) -> tuple[str, str]:
    """The role of a column of whole numbers, if it has one, and any ground for doubting that."""
    name, first = table.column_names[column], column == 0
    at_an_end = first or column == sample.shape[1] - 1
    if ids.names_an_id(name):
        return "id", ""
    if not np.ptp(sample[:, column]) or not (measured or at_an_end):
        return "", ""
    values = np.asarray(table.values[:, column], np.float64)
    if (values != np.round(values)).any():
        return "", ""
    if first and ids.numbers_the_rows(values):
        return "id", ""
    if ids.may_name_an_id(name) and (ids.never_repeats(values) or ids.never_falls(values)):
        return "id", ""
    if ids.names_a_label(name) or (first and name.lower() in ("id", "idx")):
        return "left out", "is named like a label or an id"
    if measured and (ids.is_about_the_row(name) or name.lower() in ("id", "idx", "index")):
        return "id" if first else "left out", "is named like a label or an id"
    # Among counts, the next column shows whether it is unusual never to repeat.
    unusual = measured or (first and len(np.unique(sample[:, 1])) < 0.9 * len(sample))
    if ids.never_repeats(values) and (unusual or (first and ids.never_falls(values))):
        return "id" if first else "left out", "never repeats"
    if measured and ids.never_falls(values):
        return "left out", "is sorted"
    return "", ""


def _ids(
    candidates: Mapping[str, Any], declared: "pd.Index[Any] | None", choice: ColumnChoice
) -> tuple[list[str], "pd.Index[Any] | None"]:
    """The columns that serve as ids, and those ids. Row numbers say least, so they come last."""
    asked = [name for name in choice.ids if name in candidates]
    if not asked and declared is not None and not ids.counts_up(declared):
        return [], declared
    indexes = {name: ids.as_index(candidates[name]) for name in asked or candidates}
    telling = asked or [name for name, index in indexes.items() if not ids.counts_up(index)]
    if not asked:
        telling.sort(
            key=lambda name: (indexes[name].dtype.kind == "i", not ids.may_name_an_id(name))
        )
        unique = [name for name in telling if indexes[name].is_unique]
        named = [name for name in telling if ids.may_name_an_id(name)]
        telling = unique[:1] or named or telling[:1] or list(indexes)[:1]
    if len(telling) <= 1:
        return telling, indexes[telling[0]] if telling else declared
    return telling, joined_ids(indexes[name] for name in telling)


def joined_ids(columns: Iterable[Any]) -> "pd.Index[Any]":
    return pd.Index(["/".join(map(str, parts)) for parts in zip(*columns, strict=True)])


def table_of(frame: pd.DataFrame, choice: ColumnChoice, side: Side) -> Table:
    names, aside = list(map(str, frame.columns)), (*choice.ids, *choice.ignored)
    others = {name: list(frame.iloc[:, c]) for c, name in enumerate(names) if name in aside}
    kept = [column for column, name in enumerate(names) if name not in aside]
    index = joined_ids(zip(*frame.index, strict=True)) if frame.index.nlevels > 1 else frame.index
    values = to_real(frame.iloc[:, kept] if others else frame, str(side))
    headed = all(isinstance(name, str) for name in frame.columns)
    return Table(values, [names[column] for column in kept], headed, others, index)
