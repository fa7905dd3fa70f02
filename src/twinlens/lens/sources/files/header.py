"""Where a delimited file's rows begin, and what its columns are called."""

from collections.abc import Sequence
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.sources.files.dialect import (
    Cells,
    Dialect,
    TextOptions,
    is_comment,
    is_missing,
    to_number,
)
from twinlens.lens.sources.ids import may_name_an_id

_FEWEST_RISING = 8


class Header(NamedTuple):
    first_line: int
    """Of the data, counting from 1."""
    names: list[str]
    """One for each column, or none."""
    titles: int
    """How many other lines stand above the data."""


def find_header(dialect: Dialect, saved: TextOptions, path: Path) -> Header:
    """The data begin at the first line that is half numbers. A header is the line before it."""
    sample, width = dialect.sample, len(dialect.kinds)
    start = next((n for n in range(len(sample)) if _begins_data(dialect, n)), len(sample))
    names = _names(sample[start - 1][1], dialect) if start else []
    commented = start and is_comment(sample[start - 1][1][0])
    numbered = start < len(sample) and (not names or commented) and saved.header is not False
    if numbered and (saved.header or _heads_with_numbers(dialect, start, path)):
        names, start = _names(sample[start][1], dialect), start + 1
        if start < len(sample) and _is_second_header(dialect, start):
            raise InputError(f"{path} has a second header, on line {sample[start][0]}. Keep one.")
    if start == len(sample):
        raise InputError(f"{path} has a header and no rows. Save it again.")
    if saved.header is False or len(names) != width:
        return Header(sample[start][0], [], start)
    return Header(sample[start][0], [name.strip() for name in names], start - 1)


def _begins_data(dialect: Dialect, place: int) -> bool:
    """A title such as `Layer 3, run 2` is half numbers too, but a header stands below it."""
    own, *below = (cells for _, cells in dialect.sample[place:])
    if not dialect.is_row(own):
        return False
    following = next((cells for cells in below if not is_comment(cells[0])), own)
    worded = None in dialect.read(own) or len(own) != len(dialect.kinds)
    return not (worded and not dialect.is_row(following) and _names(following, dialect))


def _names(cells: Cells, dialect: Dialect) -> Cells:
    """The columns' names, if this line could hold them."""
    width = len(dialect.kinds)
    if is_comment(cells[0]) and (
        cells[0] != "#" or len(cells) != width or dialect.delimiter == " "
    ):
        if dialect.delimiter == " ":  # a comment's words may be as many as the columns by chance
            return []
        cells = [cells[0].lstrip("#%/ "), *cells[1:]]
    if len(cells) == width - 1:  # R gives its row names no heading
        firsts = [row[0].strip() for row in dialect.body]
        numbers = all(map(str.isdecimal, firsts)) and len(set(firsts)) == len(firsts)
        cells = ["", *cells] if dialect.kinds[0] == "text" or numbers else []
    after_index = list(dropwhile(lambda name: not name.strip(), cells))
    padded_title = 2 * sum(not name.strip() for name in after_index) >= max(len(after_index), 3)
    return cells if len(cells) == width and not padded_title else []


def _heads_with_numbers(dialect: Dialect, start: int, path: Path) -> bool:
    """Whether the first line of numbers names the columns, as `0,1,2` or `,3,17,42` does."""
    (line, cells), below = dialect.sample[start], [row for _, row in dialect.sample[start + 1 :]]
    if len(cells) == len(dialect.kinds) - 1 and len(_names(cells, dialect)) > 2:
        return all(map(str.isdecimal, cells)) and _increasing(list(map(float, cells)))
    below = [row for row in below if len(row) == len(cells)]
    if len(cells) != len(dialect.kinds) or not below:
        return False
    numeric = [c for c, kind in enumerate(dialect.kinds) if kind == "number"]
    own = [c for c in numeric if to_number(cells[c], dialect.decimal) is not None]
    indexed = len(cells) > 1 and may_name_an_id(cells[0])
    worded = indexed or any(not is_missing(cells[c]) for c in set(numeric) - set(own))

    texts, columns = [cells[c].strip() for c in own], [[row[c] for row in below] for c in own]
    counting = any(texts == [str(n + first) for n in range(len(own))] for first in (0, 1))
    counting = counting and len(own) >= (1 if indexed or len(cells) == 1 else 2)
    unlike = _unlike(texts, columns, dialect.decimal)
    rising = _rises(dialect.read(cells)) and not any(_rises(dialect.read(row)) for row in below)
    if not (counting or unlike or rising):
        return False
    fractions = any(dialect.decimal in cell for column in columns for cell in column)
    if worded or (counting and len(own) > 1 and fractions):
        return True
    raise InputError(
        f"In {path}, line {line} may be a header that numbers the columns, or the first row. "
        "Pass --header or --no-header."
    )


def _is_second_header(dialect: Dialect, place: int) -> bool:
    cells, *below = (row for _, row in dialect.sample[place:])
    if any(len(row) != len(dialect.kinds) for row in (cells, *below)):
        return False
    numeric = [c for c, kind in enumerate(dialect.kinds) if kind == "number"]
    columns = [[row[c] for row in below] for c in numeric]
    return bool(below) and _unlike([cells[c].strip() for c in numeric], columns, dialect.decimal)


def _unlike(texts: Cells, columns: Sequence[Cells], decimal: str) -> bool:
    """Whether these may number units: they stand over fractions, or over far smaller counts."""
    if not all(map(str.isdecimal, texts)) or len(set(texts)) < min(2, len(texts)) or not texts:
        return False
    odd = 0
    for text, column in zip(texts, columns, strict=True):
        fractions = np.mean([decimal in cell for cell in column]) >= 0.9
        largest = max(abs(to_number(cell, decimal) or 0) for cell in column)
        ratio = float(text) / max(largest, 1) if len(column) >= _FEWEST_RISING else 0
        if ratio > 10:
            return True
        odd += bool(fractions) or ratio > 2
    return odd >= min(2, len(texts))


def _rises(values: Sequence[float | None]) -> bool:
    known = [value for value in values if value is not None]
    return len(known) >= _FEWEST_RISING and _increasing(known)


def _increasing(values: Sequence[float]) -> bool:
    return all(a < b for a, b in pairwise(values))
