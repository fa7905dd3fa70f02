"""Files that hold one value for each example: labels, groups and texts."""

import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing, unknown
from twinlens.files import read_text, unreadable
from twinlens.sources.dialect import is_blank, is_comment
from twinlens.sources.ids import as_index, names_an_id

_TEXT_NAMES = ("text", "sentence", "input", "prompt")


def _cells(path: Path, *, comments: bool) -> list[list[str]]:
    """The rows of a delimited file, below any title. The delimiter is the one that most share."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    readings = []
    for delimiter in "\t;,|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in reader if not is_blank("".join(row))]
        rows = [row for row in rows if not (comments and is_comment(row[0]))]
        rows = rows[1:] if rows and rows[0][0].startswith("sep=") else rows
        if not rows:
            raise InputError(f"{path} is empty. Give one value for each example.")
        width, count = Counter(map(len, rows[::-1])).most_common(1)[0]
        # Texts may all contain a comma; it is a delimiter only if the first row agrees too.
        first = next(
            i for i, row in enumerate(rows) if len(row) == width and (width < 2 or any(row[1:]))
        )
        readings.append((width > 1 and count == len(rows) - first, count, width, rows[first:]))
    _, _, width, rows = max(readings, key=lambda reading: reading[:3])
    if width == 1:
        rows = [
            row for row in csv.reader(io.StringIO(text), delimiter="\0") if "".join(row).strip()
        ]
        rows = [row for row in rows if not (comments and is_comment(row[0]))]
    return rows


def read_column(path: Path, rows: int) -> Any:
    """Labels or groups. The number of rows is known, which settles whether there is a header."""
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path, allow_pickle=False)
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, EOFError):
            raise InputError(f"{path} is cut, or holds Python objects. Save it again.") from None
    cells = _cells(path, comments=True)
    header = cells[0] if len(cells) == rows + 1 else []
    if len(cells) != rows + bool(header):
        raise InputError(f"{path} has {len(cells):,} lines. Give one for each of {rows:,} rows.")
    columns = [list(column) for column in zip(*cells[bool(header) :], strict=True)]
    if len(columns) > 2:
        raise InputError(f"{path} has {len(columns)} columns. Keep one, and ids if you wish.")
    if len(columns) == 2 and header and names_an_id(header[1]) and not names_an_id(header[0]):
        columns.reverse()
    if header and len(columns) == 1 and header[0] != "0" and header[0] in columns[0]:
        raise InputError(f"{path} has {len(cells):,} values. Give one for each of {rows:,} rows.")
    values = pd.Series(as_index(columns[-1])).replace("", None)
    return values.set_axis(as_index(columns[0])) if len(columns) == 2 else values.to_numpy()


def read_texts(path: Path, column: str | None) -> list[str]:
    """One example to a line, or a column of CSV or JSON Lines. Blank lines are skipped."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        records = _json_records(path)
    elif suffix in (".csv", ".tsv"):
        header, *rows = _cells(path, comments=False)
        records = [dict(zip(map(str.strip, header), row, strict=True)) for row in rows]
    elif column:
        raise InputError(f"{path} has no columns, only lines. Leave out --column, or use CSV.")
    else:
        records = [{"text": line} for line in read_text(path).split("\n") if line.strip()]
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


def _json_records(path: Path) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            found = [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON ({error}). Correct it.") from None
        records += [each if isinstance(each, dict) else {"text": each} for each in found]
    return records
