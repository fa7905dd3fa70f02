"""Files that hold a label, a group or a predicted class for each example."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.sources.features import Table, table_of_words
from twinlens.lens.sources.files.dialect import Cells, TextOptions, is_blank, is_comment, is_missing
from twinlens.lens.sources.ids import as_index, is_unnamed, may_name_an_id, names_a_label
from twinlens.support.files import unreadable
from twinlens.support.text import TextFile


def tables_in(
    text: str, delimiters: str = "\t;,|", quoting: Any = csv.QUOTE_MINIMAL
) -> list[list[Cells]]:
    """The rows below any title, for each delimiter that every one of them has as many of."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tables = []
    for delimiter in delimiters:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, quoting=quoting
        )
        if not (rows := [row for row in reader if not is_blank("".join(row))]):
            continue
        filled = max(number for number, cell in enumerate(rows[-1], start=1) if cell or number == 1)
        table = list(dropwhile(lambda row: not any(row[1:filled]) and filled > 1, rows))  # noqa: B023
        if table and (len(table[0]) > 1 or delimiter == "\0") and len(set(map(len, table))) == 1:
            used = [column for column in zip(*table, strict=True) if any(column)]
            tables.append([list(row) for row in zip(*used, strict=True)])
    return tables


def largest(tables: Iterable[list[Cells]]) -> list[Cells]:
    return max(tables, key=lambda table: (len(table), len(table[0])), default=[])


def without_sep(text: str) -> str:
    """Excel's first line, which names the delimiter."""
    return re.sub(r'\A"?sep=.*\n', "", text)


def _cells(file: TextFile, rows: int) -> list[Cells]:
    """Failing a delimiter, each line is one cell. A space is one only after a column of ids."""
    text = without_sep(file.read())
    plain = "\n".join(line for line in text.split("\n") if not is_comment(line))
    for some in (plain, text):  # a group may be called #news
        spaced = [
            t for t in tables_in(some, " ") if len(t[0]) == 2 and len({r[0] for r in t}) == len(t)
        ]
        cells = largest(tables_in(some)) or largest(spaced) or largest(tables_in(some, "\0"))
        if len(cells) >= rows:
            break
    if not cells:
        raise InputError(f"{file} is empty. Give one value for each example.")
    return cells


def read_column(file: TextFile, rows: int, notes: Notes) -> Any:
    """Labels or groups. The number of rows is known, which settles whether there is a header."""
    if (path := file.path).suffix.lower() == ".npy":
        try:
            return np.load(path, allow_pickle=False)
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, EOFError):
            raise InputError(f"{path} is cut, or holds Python objects. Save it again.") from None
    cells = _cells(file, rows)
    if len(cells[0]) == 3 and is_unnamed(cells[0][0]):  # pandas' index, beside the ids
        cells = [row[1:] for row in cells]
    above, body = cells[:-rows], cells[-rows:]
    values = _values([row[-1] for row in body])
    heading = above[-1][-1].strip() if above else ""
    # pandas heads a column that has no name with 0.
    known = heading == "0" or may_name_an_id(heading) or names_a_label(heading)
    # Lines above the values are a header and titles only if they could not be values themselves.
    titles = [row[-1] for row in (above[:-1] if known else above)]
    doubtful = bool(titles) and values.dtype.kind not in "if" and not known
    repeated = len(set(titles)) < len(titles) or (heading == "0" and titles)
    like = any(_is_like(title, values) for title in titles) or (heading in set(values) - {"0"})
    if len(body) < rows or like or repeated or (doubtful and len(titles) > 1):
        raise InputError(f"{path} has {len(cells):,} lines. Give one for each of {rows:,} rows.")
    if doubtful:
        notes.said.append(f"{heading!r} taken for the header of {path.name}")
    if len(body[0]) == 1:
        return values.to_numpy()
    first = _values([row[0] for row in body])
    if above and may_name_an_id(above[-1][-1]) and not may_name_an_id(above[-1][0]):
        first, values = values, first
    if len(body[0]) > 2 or not first.is_unique:
        raise InputError(f"{path} has {len(body[0])} columns. Keep one, and ids if you wish.")
    return values.set_axis(as_index(list(first)))


def read_predictions(path: Path, saved: TextOptions) -> Table:
    """A class for each row, in words or numbers, perhaps beside ids."""
    file = TextFile(path, saved.encoding)
    stated = largest(tables_in(file.read(), saved.delimiter)) if saved.delimiter else []
    top, *body = stated or _cells(file, 0)
    header = saved.header
    if header is None:
        columns = map(_values, map(list, zip(*body, strict=True)))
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
    return table_of_words(frame.apply(lambda column: _values(list(column))))


def _values(cells: list[str]) -> "pd.Series[Any]":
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
        return _values([cell]).dtype.kind in "if" or is_missing(cell)
    return re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", str(each)) for each in set(values)}
