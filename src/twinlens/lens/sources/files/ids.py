"""Telling a table's ids from its features."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lens.sources.arrays import Identified

_ID_NAME = re.compile(
    r"|#|no\.?|nr\.?|row|key|name|unnamed: ?\d+|__index_level_\d+__"
    r"|(.*[ _.-]|row|sample|example)?(ids?|idx|index)"
)


def names_an_id(name: object) -> bool:
    return bool(_ID_NAME.fullmatch(str(name).strip().lower()))


def as_index(ids: Sequence[Any] | np.ndarray) -> "pd.Index[Any]":
    """Whole numbers as numbers, so that `7`, `7.0` and `"7"` are one id; anything else as text."""
    texts = [
        each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in ids
    ]
    whole = [re.fullmatch(r"(-?\d{1,18})([.,]0*)?", text.strip()) for text in texts]
    numbers = [int(match[1]) for match in whole if match]
    return pd.Index(numbers if len(numbers) == len(texts) else [text.strip() for text in texts])


def _numbers_rows(column: np.ndarray) -> bool:
    """Whether it holds 0, 1, 2, … or 1, 2, 3, …, in that order or, if there are many, in any."""
    values = np.sort(column) if len(column) >= 10 else column
    return any(np.array_equal(values, np.arange(len(column)) + start) for start in (0, 1))


def with_ids(table: np.ndarray, ids: Sequence[Any] | None) -> np.ndarray | Identified:
    """A table's features, less a first column that only numbers its rows."""
    found: Sequence[Any] | np.ndarray | None = ids
    if table.ndim == 2 and table.shape[1] > 1 and _numbers_rows(table[:, 0]):
        found, table = table[:, 0] if ids is None else ids, table[:, 1:]
    return table if found is None else Identified(table, as_index(found))
