"""Activations that are already computed: NumPy, PyTorch and JAX arrays, data frames and lists."""

import math
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing
from twinlens.lens.sources import pooling
from twinlens.lens.subjects import LOGITS, Batch, Side, Subject, Wanted

UNNAMED = "activations"
"""The component of a subject that is a single array."""

_RUNS_PER_BATCH = 64


def to_numpy(value: Any, name: str) -> np.ndarray:
    """Any array-like, without copying where that can be avoided. It is never written to."""
    torch = sys.modules.get("torch")  # a tensor can only exist if its library is imported
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        exotic = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if exotic else value).numpy(force=True)
    if hasattr(value, "toarray"):
        raise InputError(f"{name} is a sparse matrix. Convert it with .toarray().")
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked values. Fill them, or remove their rows.")
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Pool or pad them.") from None


def to_real(value: Any, name: str) -> np.ndarray:
    """An array of real numbers whose first axis is the rows."""
    if isinstance(value, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(value)
        numeric = pd.api.types.is_numeric_dtype
        if others := [column for column, kind in frame.dtypes.items() if not numeric(kind)]:
            raise InputError(
                f"{name} has columns that are not numbers: {listing(others)}. "
                "Drop them, or make them the index."
            )
        if not any(map(pd.api.types.is_complex_dtype, frame.dtypes)):
            value = frame.to_numpy(np.float64, na_value=np.nan)
    array = to_numpy(value, name)
    real = array.dtype.kind in "biuf" or np.can_cast(array.dtype, np.float32)
    if not real or array.ndim == 0:
        found = f"{array.dtype} values" if array.ndim else f"a {type(value).__name__}"
        raise InputError(f"{name} must be an array of real numbers, rows first; found {found}.")
    if len(array) < 2 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}. It needs 2 rows or more, and a feature.")
    return array


@dataclass(frozen=True)
class Identified:
    """An array from a file, with the id of each of its rows."""

    values: np.ndarray
    index: "pd.Index[Any]"


class Captured(dict[str, np.ndarray]):
    """Activations by name, with what is known of their rows, which `compare` then uses."""

    groups: np.ndarray | None = None
    labels: np.ndarray | None = None
    scored: np.ndarray | None = None
    _shuffle: list[int] | None = None


class Arrays(Subject):
    """A subject made of named arrays. Axes after the first are flattened into features."""

    def __init__(
        self, name: str, value: Any, pool: str | None = None, feature_axis: int | None = None
    ) -> None:
        named = value if isinstance(value, Mapping) else {UNNAMED: value}
        if not named:
            raise InputError(f"{name} has no components. Give it at least one array.")
        self.captured = value if isinstance(value, Captured) else Captured()
        self.arrays: dict[str, np.ndarray] = {}
        self.indexes: dict[str, pd.Index] = {}
        self.orders: dict[str, np.ndarray] = {}
        """For an array whose rows are in another order, where each of the shared rows is."""
        self._pool = pool or "flatten"
        for key, array in named.items():
            component = str(key)
            if isinstance(array, Identified | pd.DataFrame | pd.Series):
                self.indexes[component] = array.index
            values = array.values if isinstance(array, Identified) else array
            x = to_real(values, str(Side(name, component)))
            self.arrays[component] = pooling.with_features_at(x, feature_axis)
        columns = named[LOGITS].columns if isinstance(named.get(LOGITS), pd.DataFrame) else []
        self._classes = list(columns) if all(isinstance(each, str) for each in columns) else []
        if LOGITS in self.arrays and self.arrays[LOGITS].ndim > 2:
            raise InputError(
                f"{name}/{LOGITS} has shape {self.arrays[LOGITS].shape}. Outputs must be "
                "rows × classes: reshape every component so that each prediction is a row."
            )
        if self._pool == "positions":
            raise InputError(
                f"Saved arrays have one row for each example. To take {name} by position, reshape "
                "it so that each position is a row, and pass groups."
            )

    @property
    def classes(self) -> list[str] | None:
        return self._classes or None

    @cached_property
    def widths(self) -> dict[str, int]:
        return {key: self._rows(array[:1]).shape[1] for key, array in self.arrays.items()}

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        places = {key: self.orders[key][batch.ids] for key in components if key in self.orders}
        return {key: self._rows(self.arrays[key][places.get(key, batch.ids)]) for key in components}

    def _rows(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "V":  # bfloat16 and the like
            array = array.astype(np.float32)
        return pooling.to_rows(
            array.reshape(len(array), -1) if array.ndim == 1 else array, self._pool
        )


@dataclass(frozen=True)
class ArrayInputs:
    """The rows that several subjects' arrays share."""

    rows: int
    groups: int
    group_of_row: np.ndarray | None
    labels: np.ndarray | None
    scored: np.ndarray | None
    names: "pd.Index[Any] | None"
    can_skip: bool = True

    @property
    def labelled(self) -> bool:
        return self.labels is not None

    def describe(self, example: int) -> str:
        return f"row {example}" if self.names is None else str(self.names[example])

    def batches(self, rows: int, wanted: Wanted | None = None) -> Iterator[Batch]:
        """Each batch is runs of rows from all over, since saved rows are often sorted by class."""
        rows *= 16 if wanted else 1  # few of them will be
        run = max(1, rows // _RUNS_PER_BATCH)
        count = math.ceil(self.rows / (run * _RUNS_PER_BATCH))
        for number in range(count):
            ids = np.add.outer(np.arange(number * run, self.rows, count * run), np.arange(run))
            ids = ids[ids < self.rows]
            groups = ids if self.group_of_row is None else self.group_of_row[ids]
            if wanted:
                ids, groups = ids[wanted(groups)], groups[wanted(groups)]
            labels, scored = (None if x is None else x[ids] for x in (self.labels, self.scored))
            if len(ids):
                yield Batch(None, ids, groups, labels, scored)
