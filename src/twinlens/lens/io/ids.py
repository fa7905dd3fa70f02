"""What a column's name or values say of it: an id, a label, or nothing."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lens.components import LOGITS

_UNNAMED = re.compile(r"|unnamed: ?\d+(_level_\d+)?|__index_level_\d+__")
_ID = r"(ids?|idxs?|index|indexes|indices|uu?id)"
_LABEL = re.compile(r"(.*_)?(label|target|class|group|y|prediction|pred)s?")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name.strip()).lower()


def is_unnamed(name: str) -> bool:
    """As pandas heads an index."""
    return bool(_UNNAMED.fullmatch(name.strip().lower()))


def names_an_id(name: str) -> bool:
    """Such as `image_id` or `imageId`, which no feature would be called."""
    return is_unnamed(name) or bool(re.fullmatch(f".+_{_ID}", _snake_case(name)))


def may_name_an_id(name: str) -> bool:
    """Also `id` or `index`, which could as well be a word that is counted, or a class."""
    return names_an_id(name) or bool(re.fullmatch(_ID, _snake_case(name)))


def names_a_label(name: str) -> bool:
    """Such as `labels` or `gold_label`; but not `class_3`, which is a unit."""
    return bool(_LABEL.fullmatch(_snake_case(name)))


def as_index(ids: Sequence[Any] | np.ndarray) -> "pd.Index[Any]":
    """Whole numbers as numbers, so that `7`, `7.0` and `"7"` are one id; anything else as text."""
    texts = [
        each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in ids
    ]
    whole = [re.fullmatch(r"(-?\d{1,18})([.,]0*)?", text.strip()) for text in texts]
    numbers = [int(match[1]) for match in whole if match]
    return pd.Index(numbers if len(numbers) == len(texts) else [text.strip() for text in texts])


def counts_up(index: "pd.Index[Any]") -> bool:
    return any(index.equals(pd.RangeIndex(start, start + len(index))) for start in (0, 1))


def items_in(pairs: int) -> int:
    """How many items have so many pairs; 0 if none do."""
    items = (1 + math.isqrt(1 + 8 * pairs)) // 2
    return items if items * (items - 1) == 2 * pairs else 0


def id_counts(shapes: Iterable[tuple[int, ...]], *, tables: bool) -> set[int]:
    """How many ids would fit these arrays: one for each row, or for each item of a table."""
    if not tables:
        return {shape[0] for shape in shapes if len(shape) > 1}
    return {
        shape[1] if shape[1:] and shape.count(shape[1]) > 1 else items_in(max(shape, default=0))
        for shape in shapes
    }


def ids_among(arrays: Mapping[str, Any], *, tables: bool) -> str | None:
    """Which of some named arrays gives the ids of the others' rows, if one does."""
    shapes = {name: tuple(getattr(x, "shape", ())) for name, x in arrays.items()}
    for name, x in arrays.items() if len(arrays) > 1 else ():
        own = name.rpartition("/")[2]
        if name == LOGITS or not isinstance(x, np.ndarray) or not x.ndim:
            continue
        if own.lower() in ("id", "ids") and x.size in x.shape:
            return name
        named = x.dtype.kind in "OUS" or (x.dtype.kind in "iu" and may_name_an_id(own))
        others = (shape for other, shape in shapes.items() if other != name)
        fits = named and x.ndim == 1 and len(x) in id_counts(others, tables=tables)
        if fits and as_index(x).is_unique:
            return name
    return None
