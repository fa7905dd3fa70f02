"""From what a user gives as `by`, to the properties of the rows that scores are broken down by."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.io.texts import read_fields
from twinlens.lens.row_index import Inputs
from twinlens.lens.source import Shared
from twinlens.lens.sources.alignment import Columns, Order
from twinlens.lens.stats.levels import MOST_LEVELS, Property
from twinlens.lens.subjects import Opened
from twinlens.support.text import TextFile, encodable

MOST_PROPERTIES = 10
POSITION, LABEL, UNNAMED = "position", "label", "by"

ColumnsFor = Callable[[Any], Columns | None]
"""What reads this value for each example, into the order of the examples."""


def in_each_set(sets: Mapping[str, Shared], by: Any, cuts: Any) -> dict[str, Shared]:
    """The sets of inputs, each with its own `by` and `cuts`, both by the property's name."""
    if by is None:
        if cuts is not None:
            raise InputError("cuts says where to cut the numbers of by. Give by too.")
        return dict(sets)
    for_sets = isinstance(by, Mapping) and len(by) > 0 and "" not in sets and set(by) <= set(sets)
    given = {split: _by_name(own) for split, own in by.items()} if for_sets else {}
    if not for_sets:
        given = dict.fromkeys(sets, named := _by_name(by))
        if len(sets) > 1 and not all(_is_a_name(each) for each in named.values()):
            raise InputError(
                "Each set has its own values of by. Give them by its name, as in by={NAME: ...} "
                f"or --by NAME=FILE, for: {listing(sets)}."
            )
    chosen = _cuts(cuts, list(dict.fromkeys(name for own in given.values() for name in own)))
    return {split: replace(own, by=given.get(split), cuts=chosen) for split, own in sets.items()}


def _is_a_name(given: Any) -> bool:
    return isinstance(given, str) and not _is_a_file(given)


def _is_a_file(given: Any) -> bool:
    with suppress(OSError, ValueError, RuntimeError):  # text that could be no path
        return isinstance(given, PathLike) or Path(given).expanduser().is_file()
    return False


def _by_name(by: Any) -> dict[str, Any]:
    """A few strings that all differ would make no levels, so they are names."""
    if isinstance(by, Mapping | pd.DataFrame):
        found = [(str(name), by[name]) for name in by]
    else:
        listed = isinstance(by, list | tuple) and len(by) <= MOST_PROPERTIES
        names = (
            listed and all(isinstance(x, str | PathLike) for x in by) and len(set(by)) == len(by)
        )
        found = [(_name_of(each), each) for each in (by if names else [by])]
    named = {encodable(name): each for name, each in found}
    if len(named) < len(found) or not 0 < len(named) <= MOST_PROPERTIES:
        raise InputError(f"Give by from 1 to {MOST_PROPERTIES} things, each with its own name.")
    return named


def _name_of(given: Any) -> str:
    if isinstance(given, str | PathLike):
        return Path(given).stem if _is_a_file(given) else str(given)
    name = getattr(given, "name", None)
    return name if isinstance(name, str) and name else UNNAMED


def _cuts(cuts: Any, names: Sequence[str]) -> dict[str, list[float]]:
    if cuts is None:
        return {}
    if not isinstance(cuts, Mapping):
        if len(names) > 1:
            raise InputError(
                f"Say which of {listing(names)} to cut, as in cuts={{{names[0]!r}: [2, 10]}} or "
                f"--cuts {names[0]}=2,10."
            )
        cuts = {names[0]: cuts}
    checked = {}
    for name, own in cuts.items():
        if name not in names:
            raise unknown("name in cuts:", name, names)
        try:
            numbers = np.array(own, float)
        except (TypeError, ValueError):
            numbers = np.empty(0)
        listed = numbers.ndim == 1 and 0 < len(numbers) < MOST_LEVELS
        if not (listed and np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()):
            raise InputError(
                f"The cuts of {name} must be a list of rising numbers, such as [2, 10], and fewer "
                f"than {MOST_LEVELS:,}. Each begins a level."
            )
        checked[name] = numbers.tolist()
    return checked


def with_properties(
    opened: Opened,
    shared: Shared,
    columns_for: ColumnsFor = lambda given: None,
    own: Callable[[], Mapping[str, Any]] = dict,
) -> Opened:
    """`own` gives the properties that these inputs have by name, with their values."""
    if not shared.by:
        return opened
    inputs, found = opened.inputs, []
    named = any(isinstance(given, str) for given in shared.by.values())
    known = {**_columns_of(shared.inputs, shared.column), **own()} if named else {}
    for name, given in shared.by.items():
        cuts, word = (shared.cuts or {}).get(name), given if isinstance(given, str) else None
        if word == LABEL and cuts is not None:
            raise InputError("Labels are classes, so they cannot be cut. Leave out their cuts.")
        if word == LABEL and shared.labels is not None:
            labels = _read(shared.labels, name, inputs, columns_for)
            found.append(Property.of(name, pd.Categorical(labels), cuts))
        elif word in known:
            values = _read(known[word], name, inputs, columns_for, may_lack=True)
            found.append(
                Property.of(name, pd.Categorical(values) if word == LABEL else values, cuts)
            )
        elif word == POSITION:
            _require_positions(inputs)
            found.append(Property.of_positions(name, cuts))
        elif word == LABEL:
            found.append(_of_own_labels(name, opened))
        elif word is not None and not _is_a_file(word):
            if Path(word).suffix:
                raise InputError(f"{word} does not exist. Correct the path that by is given.")
            raise unknown("name or file for by:", word, dict.fromkeys([*known, POSITION, LABEL]))
        else:
            given = TextFile(given, shared.encoding) if isinstance(given, str | PathLike) else given
            found.append(Property.of(name, _read(given, name, inputs, columns_for), cuts))
    for each in () if inputs.one_pass else found:  # a stream is counted as it is read
        each.require_fit(inputs)
    return replace(opened, by=found)


def _columns_of(inputs: Any, column: str | None) -> Mapping[str, Any]:
    """Of a file or a data frame that holds the texts."""
    if isinstance(inputs, pd.DataFrame):
        return {str(name): column.to_numpy() for name, column in inputs.items()}
    return (
        read_fields(inputs, column)
        if isinstance(inputs, TextFile) and inputs.path.is_file()
        else {}
    )


def _require_positions(inputs: Inputs) -> None:
    if (index := inputs.index) is not None:
        several = index.positions is not None and bool(index.positions.any())
    else:
        several = inputs.one_pass or inputs.example_count != max(inputs.rows, inputs.output_rows)
    if not several:
        raise InputError(
            "Each row is a whole example, so it has no position. Give models pool='positions', or "
            "give by a value for each row."
        )


def _of_own_labels(name: str, opened: Opened) -> Property:
    if not opened.inputs.labelled:
        raise InputError("These inputs have no labels to break scores down by. Pass labels.")
    first = next(iter(opened.subjects.values()))
    return Property(name, first.answer, "labels")


def _read(
    given: Any, name: str, inputs: Inputs, columns_for: ColumnsFor, *, may_lack: bool = False
) -> Any:
    """A value for each example, or failing that for each row. If the inputs brought the values,
    they `may_lack` some, whose rows are in no level."""
    if isinstance(given, list | tuple) and any(isinstance(each, str) for each in given):
        given = np.array(given, object)  # or NumPy would write a missing value as "nan"
    if isinstance(given, np.ndarray) and given.dtype.kind in "OU":
        given = np.where(given == "", np.array(None), given)
    if not isinstance(given, TextFile):
        shape = to_numpy(given, name).shape
        if not shape or shape[1:] not in ((), (1,)):
            raise InputError(
                f"{name} has shape {shape}. Give a name, a file, or a value for each example."
            )
    readers = [columns_for(given)]
    counts = dict.fromkeys([inputs.example_count, inputs.rows, inputs.output_rows])
    if inputs.one_pass and not isinstance(given, TextFile):
        counts = {len(given): None}
    taken = {reader.rows for reader in readers if reader}
    readers += [Columns(count, Order()) for count in counts if count and count not in taken]
    usable = [replace(reader, may_lack=may_lack) for reader in readers if reader]
    if not isinstance(given, TextFile):
        usable = [reader for reader in usable if reader.takes(len(given))]
        if not usable:
            return to_numpy(given, name).ravel()  # `Property.require_fit` refuses it
    refusals = []
    for reader in usable:
        try:
            values = reader.column(given, name)
        except InputError as refusal:
            refusals.append(refusal)
            if isinstance(given, TextFile):  # whose length shows only when it is read
                continue
            break
        if isinstance(given, TextFile):
            _refuse_header_as_a_value(given, values)
        reader.order.warnings_beside(unidentified=reader.order.source == name)
        dtype = getattr(given, "dtype", None)
        return (
            pd.Categorical(values, dtype=dtype)
            if isinstance(dtype, pd.CategoricalDtype)
            else values
        )
    raise refusals[0]


def _refuse_header_as_a_value(file: TextFile, values: np.ndarray) -> None:
    """In a file that is one value short, the header makes up the count and shifts every value."""
    if values.dtype.kind in "biuf" or file.path.suffix.lower() == ".npy":
        return
    counts = pd.Series(values).value_counts()
    first_line = file.read().lstrip().partition("\n")[0].strip(' "\r')
    if list(counts.index[counts == 1]) == [first_line]:
        raise InputError(
            f"The first line of {file}, {first_line!r}, may be a header. Give it a header, and "
            f"then a value for each of {len(values):,} rows."
        )
