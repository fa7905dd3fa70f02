"""Files that hold a label, a group or a predicted class for each example."""

import csv
import io
import re
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing
from twinlens.lens.io.dialect import Cells, TextOptions, is_blank, is_comment, is_missing
from twinlens.lens.io.features import Table, table_of_words
from twinlens.lens.io.ids import as_index, is_unnamed, may_name_an_id, names_a_label
from twinlens.lens.notes import Notes
from twinlens.support.files import unreadable
from twinlens.support.text import TextFile

DELIMITERS, ONE_COLUMN = "\t;,|", "\0"


def table_in(text: str, delimiters: str, *, keep_spaces: bool = False) -> list[Cells]:
    """The largest table below any title, by a delimiter that each of its rows has as many of."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tables = (_table(text, delimiter, keep_spaces) for delimiter in delimiters)
    return max(tables, key=lambda table: (len(table), sum(map(len, table))))


def _table(text: str, delimiter: str, keep_spaces: bool) -> list[Cells]:
    style: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": not keep_spaces}
    try:
        rows = list(csv.reader(io.StringIO(text), strict=True, **style))
    except csv.Error:  # saved without quoting, so a quotation mark is only a character
        rows = list(csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONE, **style))
    rows = [row for row in rows if not is_blank("".join(row))]
    if rows and any(rows[-1][1:]):
        rows = list(dropwhile(lambda row: not any(row[1:]), rows))
    if len(set(map(len, rows))) != 1 or (len(rows[0]) == 1 and delimiter != ONE_COLUMN):
        return []
    used = filter(any, zip(*rows, strict=True))
    return [list(row) for row in zip(*used, strict=True)]


def _cells(file: TextFile, rows: int, delimiters: str = DELIMITERS) -> list[Cells]:
    """Failing a delimiter, each line is one cell. A space is one only after a column of ids."""
    text = file.read()
    plain = "\n".join(line for line in text.split("\n") if not is_comment(line))
    for some in (plain, text):  # a group may be called #news
        spaced = table_in(some, " ")
        ids = len({row[0] for row in spaced if len(row) == 2}) == len(spaced)
        cells = table_in(some, delimiters) or (spaced if ids else []) or table_in(some, ONE_COLUMN)
        if len(cells) >= rows:
            break
    if not cells:
        raise InputError(f"{file} is empty. Give one value for each example.")
    return cells


def read_column(file: TextFile, rows: int, notes: Notes) -> Any:
    """Labels or groups. The number of rows is known, which settles whether there is a header."""
    if file.path.suffix.lower() == ".npy":
        try:
            return np.load(file.path, allow_pickle=False)
        except OSError as error:
            raise unreadable(file.path, error) from None
        except (ValueError, EOFError):
            raise InputError(f"{file} is cut, or holds Python objects. Save it again.") from None
    cells = _cells(file, rows)
    if len(cells[0]) == 3 and is_unnamed(cells[0][0]):  # pandas' index, beside the ids
        cells = [row[1:] for row in cells]
    if may_name_an_id(cells[0][-1]) and not may_name_an_id(cells[0][0]):
        cells = [row[::-1] for row in cells]
    above, body = [row[-1] for row in cells[:-rows]], cells[-rows:]
    values, ids = values_of([row[-1] for row in body]), values_of([row[0] for row in body])
    # pandas heads a column that has no name with 0.
    like = above != ["0"] and any(_is_like(title, values) for title in above)
    if len(body) < rows or like or len(set(above)) < len(above):
        raise InputError(f"{file} has {len(cells):,} lines. Give one for each of {rows:,} rows.")
    if above and values.dtype.kind not in "if":
        notes.said.append(f"{listing(map(repr, above))} taken for the header of {file.path.name}")
    if len(body[0]) == 1:
        return values.to_numpy()
    if len(body[0]) > 2 or not ids.is_unique:
        raise InputError(f"{file} has {len(body[0])} columns. Keep one, and ids if you wish.")
    return values.set_axis(as_index(list(ids)))


def read_predictions(path: Path, saved: TextOptions) -> Table:
    """A class for each row, in words or numbers, perhaps beside ids."""
    top, *body = _cells(TextFile(path, saved.encoding), 0, saved.delimiter or DELIMITERS)
    header = saved.header
    if header is None:
        columns = map(values_of, map(list, zip(*body, strict=True)))
        like = [bool(cell) and _is_like(cell, x) for cell, x in zip(top, columns, strict=False)]
        named = any(may_name_an_id(cell) or names_a_label(cell) for cell in top)
        unlike = len(top) > 1 and not any(like)
        header = not all(like) or top == ["0"]  # as pandas heads a column that has no name
        if header and not (named or unlike):
            raise InputError(
                f"In {path}, {top[-1]!r} may be a header or the first prediction. "
                "Pass --header or --no-header."
            )
    frame = pd.DataFrame(body, columns=top) if header else pd.DataFrame([top, *body])
    return table_of_words(frame.apply(lambda column: values_of(list(column))))


def values_of(cells: list[str]) -> "pd.Series[Any]":
    """Numbers if most of them are, so that a stray word or `n/a` counts as missing.

    Sections 1.1 and 1.10 stay text.
    """
    texts = pd.Series(cells, dtype=object).str.strip()
    numbers = pd.to_numeric(texts, errors="coerce")
    merged = (numbers % 1).any() and numbers.nunique() < texts[numbers.notna()].nunique()
    mostly = 2 * numbers.count() > len(cells)
    return numbers if mostly and not merged else texts.where(texts != "")


def _is_like(cell: str, values: "pd.Series[Any]") -> bool:
    """A number among numbers, a missing value, or a name such as `doc7` among `doc1` and `doc2`."""
    if values.dtype.kind in "if":
        return values_of([cell]).dtype.kind in "if" or is_missing(cell) or not cell
    return re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", str(each)) for each in set(values)}
