"""Files of texts for models to read: lines, CSV, JSON or JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.io.chats import with_chats
from twinlens.lens.io.columns import DELIMITERS, ONE_COLUMN, table_in
from twinlens.lens.io.dialect import Cells, is_blank
from twinlens.lens.io.ids import is_unnamed
from twinlens.lens.notes import Notes
from twinlens.support.text import WESTERN, TextFile, decoded

_TEXT_NAMES = ("text", "sentence", "input", "prompt", "messages")


def read_texts(file: TextFile, column: str | None, notes: Notes) -> list[str]:
    """One example to a line, or a column of a table. Blank lines are skipped."""
    content, used = decoded(path := file.path, file.encoding)
    if used == WESTERN and file.encoding is None:
        # Windows' code pages share their punctuation, and differ in their letters.
        if unsure := re.search(r"[^\x00-\x7f\xa0–—‘’“”•…]", content):
            near = content[max(0, unsure.start() - 10) : unsure.end() + 10]
            raise InputError(
                f"{path} is not UTF-8. As Windows-1252 it has {near!r}: if that is right, pass "
                "--encoding cp1252 (encoding=), or else name the right encoding."
            )
        notes.said.append("texts read as Windows-1252")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        records = _json_records(content, path)
    elif suffix in (".csv", ".tsv"):
        header, *rows = _table(content, path, column) or [[]]
        records = [dict(zip(map(str.strip, header), row, strict=True)) for row in rows]
    elif column:
        raise InputError(f"{path} has no columns, only lines. Leave out --column, or use CSV.")
    else:
        records = [{"text": line} for line in content.split("\n") if line.strip()]
    if not records:
        raise InputError(f"{path} holds no examples. Give one on each line.")

    names = {name.lower(): name for name in records[0]}
    usual = [names[name] for name in _TEXT_NAMES if name in names]
    if not usual and len(only := [name for name in records[0] if not is_unnamed(name)]) == 1:
        # Were it the first of the texts, and no heading, it would have several words as they do.
        phrases = sum(" " in str(record.get(only[0])) for record in records) > len(records) / 2
        usual = only if len(records[0]) > 1 or (phrases and " " not in only[0]) else []
    if column is None and len(usual) != 1:
        raise InputError(
            f"Which column of {path} is the text? Pass --column: {listing(records[0], 10)}. "
            "Texts with no header go in a .txt file."
        )
    if column is not None and column not in records[0]:
        raise unknown(f"column of {path}:", column, records[0])
    texts = with_chats([record.get(column or usual[0]) for record in records])
    for number, each in enumerate(texts, start=1):
        if not isinstance(each, str) or not each.strip():
            raise InputError(f"Example {number} of {path} has no text. Fill it in, or remove it.")
    return list(texts)


def _table(content: str, path: Path, column: str | None) -> list[Cells]:
    lines = [line for line in content.split("\n") if not is_blank(line)]
    top, tabbed = "".join(lines[:1]).strip(' "'), path.suffix.lower() == ".tsv"
    marks = "\t" if tabbed and not re.search("[;,|]", top) else DELIMITERS
    table, single = table_in(content, marks), table_in(content, ONE_COLUMN)
    few = 2 * len(table) <= len(single) and not set(top) & set(marks)
    if few or top == column or top.lower() in _TEXT_NAMES:
        return single
    if not table:
        raise InputError(
            f"The rows of {path} differ in their numbers of cells. Quote each text that holds "
            "the delimiter, or save the texts as JSON Lines, or one to a line in a .txt file."
        )
    # A cell of several lines is believed, unless each of those lines is a row of its own.
    joined = [cell for row in table for cell in row if "\n" in cell]
    if joined and {line.count("\t") for line in lines} == {len(table[0]) - 1}:
        raise InputError(
            f"In {path}, the quotation mark before {joined[0][:30]!r} would join several lines "
            "into one text. Save the texts as JSON Lines, or one to a line in a .txt file."
        )
    return table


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
    one_chat = len(found) == 1 and path.suffix.lower() != ".json" and with_chats(found) != found
    if len(found) == 1 and isinstance(found[0], list) and not one_chat:
        found = found[0]
    elif len(found) == 1 and isinstance(found[0], dict) and path.suffix.lower() == ".json":
        raise InputError(f"{path} holds one object. Save a list of texts, or of objects with one.")
    return [each if isinstance(each, dict) else {"text": each} for each in found]
