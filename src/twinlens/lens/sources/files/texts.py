"""Files of texts for models to read: lines, CSV, JSON or JSON Lines."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.notes import Notes
from twinlens.lens.sources.files.columns import largest, tables_in, without_sep
from twinlens.lens.sources.files.dialect import Cells, is_blank
from twinlens.support.text import WESTERN, TextFile, decoded

_TEXT_NAMES = ("text", "sentence", "input", "prompt")


def read_texts(file: TextFile, column: str | None, notes: Notes) -> list[str]:
    """One example to a line, or a column of a table. Blank lines are skipped."""
    content, used = decoded(path := file.path, file.encoding)
    if used == WESTERN and file.encoding is None:
        word = next(word for word in content.split() if not word.isascii())
        text = (
            f"{path} is not UTF-8, and was read as Windows-1252, which gives words such as "
            f"{word[:30]!r}. Confirm that with --encoding cp1252, or name the right encoding."
        )
        notes.warn("encoding", path, text)
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        records = _json_records(content, path)
    elif suffix in (".csv", ".tsv"):
        header, *rows = _table(without_sep(content), path) or [[]]
        records = [dict(zip(map(str.strip, header), row, strict=True)) for row in rows]
    elif column:
        raise InputError(f"{path} has no columns, only lines. Leave out --column, or use CSV.")
    else:
        records = [{"text": line} for line in content.split("\n") if line.strip()]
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
    for number, each in enumerate(texts, start=1):
        if not isinstance(each, str) or not each.strip():
            raise InputError(f"Example {number} of {path} has no text. Fill it in, or remove it.")
    return [str(each) for each in texts]


def _table(content: str, path: Path) -> list[Cells]:
    """Many sets of texts are saved without quoting, so a quotation mark is only a character."""
    plain_top = not re.search("[;,|]", content.partition("\n")[0])
    marks = "\t" if path.suffix.lower() == ".tsv" and plain_top else "\t;,|"
    quoted = largest(tables_in(content, marks)) or largest(tables_in(content, "\0"))
    literal = largest(tables_in(content, marks, csv.QUOTE_NONE))
    delimiter = next((each for each in marks if tables_in(content, each) == [quoted]), "\0")
    proper = _quotes_pair_up(content, delimiter)
    lines = sum(not is_blank(line) for line in content.split("\n"))
    spans = any("\n" in cell for row in quoted for cell in row)
    if spans and (not proper or len(literal) == lines):
        start = next(cell for row in quoted for cell in row if "\n" in cell)
        raise InputError(
            f"In {path}, the quotation mark before {start[:30]!r} would join several lines into "
            "one text. Save the texts as JSON Lines, or one to a line in a .txt file."
        )
    return quoted if proper else literal or largest(tables_in(content, "\0", csv.QUOTE_NONE))


def _quotes_pair_up(content: str, delimiter: str) -> bool:
    """Whether every quoted cell ends where CSV says that it must."""
    try:
        list(
            csv.reader(
                io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True
            )
        )
    except csv.Error:
        return False
    return True


def _json_records(content: str, path: Path) -> list[dict[str, Any]]:
    """A `.json` file may hold one list, or a value on each line as the others do."""
    found: list[Any] = []
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    place = len(content) - len(content.lstrip())
    try:
        while place < len(content):
            value, place = decoder.raw_decode(content, place)
            found.append(value)
            place = space.match(content, place).end()  # type: ignore[union-attr]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Correct it.") from None
    if len(found) == 1 and isinstance(found[0], list):
        found = found[0]
    elif len(found) == 1 and isinstance(found[0], dict) and path.suffix.lower() == ".json":
        raise InputError(f"{path} holds one object. Save a list of texts, or of objects with one.")
    return [each if isinstance(each, dict) else {"text": each} for each in found]
