"""Files that hold one value for each example: labels, groups and texts."""

import csv
import io
import json
import re
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.sources.files.dialect import is_blank, is_comment
from twinlens.lens.sources.files.ids import as_index, names_an_id
from twinlens.support.files import unreadable
from twinlens.support.text import read_text

_TEXT_NAMES = ("text", "sentence", "input", "prompt")


def _cells(path: Path, encoding: str | None) -> list[list[str]]:
    """The rows of a delimited file, below any title. Failing a delimiter, each line is one cell."""
    text = re.sub(r'\A"?sep=.*\n', "", read_text(path, encoding))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def read(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [row for row in reader if not is_blank("".join(row))]

    if not (lines := read("\0")):
        raise InputError(f"{path} is empty. Give one value for each example.")
    tables = []
    for rows in map(read, "\t;,|"):
        filled = max(number for number, cell in enumerate(rows[-1], start=1) if cell or number == 1)
        table = list(dropwhile(lambda row: not any(row[1:filled]) and filled > 1, rows))  # noqa: B023
        # Texts may well contain a comma. It is a delimiter only if every row has as many.
        if table and len(table[0]) > 1 and all(len(row) == len(table[0]) for row in table):
            used = [column for column in zip(*table, strict=True) if any(column)]
            tables.append([list(row) for row in zip(*used, strict=True)])
    return max(tables, key=lambda table: (len(table), len(table[0])), default=lines)


def read_column(path: Path, rows: int, encoding: str | None = None) -> Any:
    """Labels or groups. The number of rows is known, which settles whether there is a header."""
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path, allow_pickle=False)
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, EOFError):
            raise InputError(f"{path} is cut, or holds Python objects. Save it again.") from None
    cells = [row for row in _cells(path, encoding) if not is_comment(row[0])]
    above, body = cells[:-rows], cells[-rows:]
    values = _values([row[-1] for row in body])
    # Lines above the values are a header and titles only if they are not values themselves.
    unnamed = len(above) == 1 and above[0][-1] == "0"  # how pandas heads a column without a name
    if len(body) < rows or (not unnamed and any(_is_like(row[-1], values) for row in above)):
        raise InputError(f"{path} has {len(cells):,} lines. Give one for each of {rows:,} rows.")
    if len(body[0]) == 1:
        return values.to_numpy()
    first = _values([row[0] for row in body])
    if above and names_an_id(above[-1][-1]) and not names_an_id(above[-1][0]):
        first, values = values, first
    if len(body[0]) > 2 or not first.is_unique:
        raise InputError(f"{path} has {len(body[0])} columns. Keep one, and ids if you wish.")
    return values.set_axis(as_index(list(first)))


def _values(cells: list[str]) -> "pd.Series[Any]":
    """Numbers if most of them are, so that a stray word or `n/a` counts as missing."""
    texts = pd.Series(cells, dtype=object).str.strip()
    numbers = pd.to_numeric(texts, errors="coerce")
    return numbers if 2 * numbers.count() > len(cells) else texts.where(texts != "")


def _is_like(cell: str, values: "pd.Series[Any]") -> bool:
    return _values([cell]).dtype.kind in "if" if values.dtype.kind in "if" else cell in set(values)


def read_texts(path: Path, column: str | None, encoding: str | None = None) -> list[str]:
    """One example to a line, or a column of CSV or JSON Lines. Blank lines are skipped."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        records = _json_records(path, encoding)
    elif suffix in (".csv", ".tsv"):
        header, *rows = _cells(path, encoding)
        records = [dict(zip(map(str.strip, header), row, strict=True)) for row in rows]
    elif column:
        raise InputError(f"{path} has no columns, only lines. Leave out --column, or use CSV.")
    else:
        records = [{"text": line} for line in read_text(path, encoding).split("\n") if line.strip()]
    if not records:
        raise InputError(f"{path} holds no examples. Give one on each line.")

    names = {name.lower(): name for name in records[0]}
    usual = [names[name] for name in _TEXT_NAMES if name in names]
    if column is None and len(usual) != 1:
        raise InputError(
            f"Which column of {path} is the text? Pass --column: {listing(records[0], 10)}."
        )
    if column is not None and column not in records[0]:
        raise unknown(f"column of {path}:", column, records[0])
    texts = [record.get(column or usual[0]) for record in records]
    for number, text in enumerate(texts, start=1):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"Example {number} of {path} has no text. Fill it in, or remove it.")
    return [str(text) for text in texts]


def _json_records(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(read_text(path, encoding).split("\n"), start=1):
        try:
            found = [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON ({error}). Correct it.") from None
        records += [each if isinstance(each, dict) else {"text": each} for each in found]
    return records
