"""Making sure that row i is the same input in every array, label and group."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.sources.arrays import ArrayInputs, Arrays, Captured, to_numpy
from twinlens.subject import LOGITS


def align(
    subjects: Mapping[str, Arrays], labels: Any, groups: Any
) -> tuple[ArrayInputs, list[str]]:
    """The shared rows, and a warning if data frames had to be put in one order to share them."""
    rows = _row_count(subjects)
    order = _Order()
    for name, subject in subjects.items():
        for key, index in subject.indexes.items():
            subject.arrays[key] = order.apply(
                subject.arrays[key], index, f"{name}/{key}".rstrip("/")
            )

    def column(values: Any, name: str) -> np.ndarray:
        array = to_numpy(values, name)
        if array.shape not in ((rows,), (rows, 1)):
            raise InputError(f"{name} has shape {array.shape}. Give one for each of {rows:,} rows.")
        if isinstance(values, pd.Series | pd.DataFrame):
            array = order.apply(array, values.index, name)
        if (absent := pd.isna(array.ravel())).any():
            raise InputError(f"Row {absent.argmax()} of {name} is missing. Fill it in.")
        return array.ravel()

    known = _captured_rows(subjects)
    labels, groups = (
        known.labels if labels is None else labels,
        known.groups if groups is None else groups,
    )
    classes = None if labels is None else _classes(column(labels, "labels"), subjects)
    numbers = None if groups is None else pd.factorize(column(groups, "groups"))[0]
    count = rows if numbers is None else int(numbers.max()) + 1
    return ArrayInputs(rows, count, numbers, classes, known.scored), order.warnings


def _captured_rows(subjects: Mapping[str, Arrays]) -> Captured:
    captures = {name: s.captured for name, s in subjects.items() if s.captured.groups is not None}
    first, known = next(iter(captures.items()), ("", Captured()))
    for name, other in captures.items():
        if not all(
            np.array_equal(getattr(known, f), getattr(other, f)) for f in ("groups", "labels")
        ):
            raise InputError(f"{first} and {name} were captured on different inputs. Use the same.")
    return known


def _row_count(subjects: Mapping[str, Arrays]) -> int:
    (first, shape), *others = (
        (f"{name}/{key}".rstrip("/"), array.shape)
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


class _Order:
    """The index of the first data frame, to which those with the same ids are matched."""

    def __init__(self) -> None:
        self._first: tuple[str, pd.Index] | None = None
        self.warnings: list[str] = []

    def apply(self, array: np.ndarray, index: pd.Index, name: str) -> np.ndarray:
        first, ids = self._first = self._first or (name, index)
        if index.equals(ids):
            return array
        if index.is_unique and ids.is_unique and (places := index.get_indexer(ids)).min() >= 0:
            self.warnings.append(
                f"{name} has the same index as {first} in another order, so its rows were matched "
                "by index. To match them by position, pass .to_numpy()."
            )
            return np.asarray(array[places])
        if any(each.equals(pd.RangeIndex(len(each))) for each in (index, ids)):
            return array  # one of them has no ids of its own
        raise InputError(
            f"{name} and {first} have different indexes, so their rows may be different inputs. "
            "Give them the same ids, or pass .to_numpy() to match rows by position."
        )


def _classes(labels: np.ndarray, subjects: Mapping[str, Arrays]) -> np.ndarray:
    most = max((subject.widths.get(LOGITS, 0) for subject in subjects.values()), default=0)
    numbers = labels.astype(float) if labels.dtype.kind in "biuf" else np.full(len(labels), -1.0)
    wrong = (numbers < 0) | (numbers != np.round(numbers)) | (numbers >= (most or 2**62))
    if wrong.any():
        raise InputError(
            f"Row {wrong.argmax()} of labels is {labels[wrong].tolist()[0]!r}. A label is the "
            f"number of a column of {LOGITS}, counting from 0"
            + (f" to {most - 1}." if most else ".")
        )
    return numbers.astype(np.int64)
