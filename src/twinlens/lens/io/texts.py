"""Files of texts or chats for models to read: lines, CSV, JSON or JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from twinlens.errors import InputError, counted, listing, unknown
from twinlens.lens.io.chat_forms import are_chats, is_empty, with_chats
from twinlens.lens.io.columns import DELIMITERS, ONE_COLUMN, table_in, values_of
from twinlens.lens.io.dialect import Cells, is_blank
from twinlens.lens.io.ids import is_unnamed
from twinlens.lens.notes import Notes
from twinlens.support.text import WESTERN, TextFile, decoded

_TEXT_NAMES = ("text", "sentence", "input", "prompt", "messages")
_EMPTY = "\U0010fff0"  # a character that is for private use


def read_texts(file: TextFile, column: str | None, notes: Notes) -> list[str]:
    """One example to a line, or a column of a table. An empty row gives "", but a blank line is no
    row at all."""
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
        lines = content.strip("\n").split("\n")
        records = [{"text": line} for line in lines if line.strip()]
        if len(records) < len(lines):
            notes.say(f"{counted(len(lines) - len(records), 'blank line')} skipped")
    if not records:
        raise InputError(f"{path} holds no examples. Give one on each line.")

    where = f" of {path} (counting from 0)"
    if column is None and are_chats(map(_as_a_row, records)):
        return list(with_chats(list(map(_as_a_row, records)), where))
    filled = [record for record in records if not all(map(is_empty, record.values()))] or records
    column = _column(filled, column, path)
    for number, record in enumerate(records):
        if column not in record and not all(map(is_empty, record.values())):
            raise InputError(f"Input {number}{where} has no {column!r}. Fill it in, or remove it.")
    texts = [record.get(column) for record in records]
    spelled_out = suffix in (".csv", ".tsv")
    if are_chats([{"messages": text} for text in texts] if spelled_out else texts):
        chats = [
            text if is_empty(text) or isinstance(text, dict) else record | {"messages": text}
            for record, text in zip(records, texts, strict=True)
        ]
        return list(with_chats(chats, where))
    for number, text in enumerate(texts):
        if not (isinstance(text, str) or is_empty(text)):
            raise InputError(f"Input {number}{where} is not text. Correct it, or remove it.")
    return [text if isinstance(text, str) else "" for text in texts]


def read_fields(file: TextFile, column: str | None) -> dict[str, Any]:
    """Every column of a table of texts, with a value for each row that `read_texts` gives."""
    suffix = file.path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        records = _json_records(file.read(), file.path)
        names = dict.fromkeys(name for record in records for name in record)
        found = {name: [record.get(name) for record in records] for name in names}
        nested = [name for name in found if any(isinstance(x, dict | list) for x in found[name])]
        return {name: pd.Series(found[name]).to_numpy() for name in found if name not in nested}
    table = _table(file.read(), file.path, column) if suffix in (".csv", ".tsv") else []
    return {name.strip(): values_of(cells).to_numpy() for name, *cells in zip(*table, strict=True)}


def _as_a_row(record: dict[str, Any]) -> Any:
    """A bare list of messages, or an object with its keys as the forms of chats spell them."""
    if record.keys() == {"text"} and isinstance(record["text"], list):
        return record["text"]
    return {name.lower(): value for name, value in record.items()}


def _column(records: list[dict[str, Any]], column: str | None, path: Path) -> str:
    """The one that was named, or else the only one that can be the text."""
    if column is not None:
        if column not in records[0]:
            raise unknown(f"column of {path}:", column, records[0])
        return column
    names = {name.lower(): name for name in records[0]}
    usual = [names[name] for name in _TEXT_NAMES if name in names]
    if not usual and len(only := [name for name in records[0] if not is_unnamed(name)]) == 1:
        # Were it the first of the texts, and no heading, it would have several words as they do.
        phrases = sum(" " in str(record.get(only[0])) for record in records) > len(records) / 2
        usual = only if len(records[0]) > 1 or (phrases and " " not in only[0]) else []
    if len(usual) != 1:
        raise InputError(
            f"Which column of {path} is the text? Pass --column: {listing(records[0], 10)}. "
            "Texts with no header go in a .txt file."
        )
    return usual[0]


def _table(content: str, path: Path, column: str | None) -> list[Cells]:
    lines = [line for line in content.split("\n") if not is_blank(line)]
    top, tabbed = "".join(lines[:1]).strip(' "'), path.suffix.lower() == ".tsv"
    marks = "\t" if tabbed and not re.search("[;,|]", top) else DELIMITERS
    table, single = table_in(content, marks), table_in(content, ONE_COLUMN)
    few = 2 * len(table) <= len(single) and not set(top) & set(marks)
    if few or top == column or top.lower() in _TEXT_NAMES:
        return _with_empty_rows(content)
    if not table:
        raise InputError(
            f"The rows of {path} differ in their numbers of cells. Quote each text that holds "
            "the delimiter, or save the texts as JSON Lines, or one to a line in a .txt file."
        )
    if "completion" in map(str.lower, table[0]):  # which often begins with a space
        exact = table_in(content, marks, keep_spaces=True)
        table = exact if exact[:1] == table[:1] else table
    # A cell of several lines is believed, unless each of those lines is a row of its own.
    joined = [cell for row in table for cell in row if "\n" in cell]
    if joined and {line.count("\t") for line in lines} == {len(table[0]) - 1}:
        raise InputError(
            f"In {path}, the quotation mark before {joined[0][:30]!r} would join several lines "
            "into one text. Save the texts as JSON Lines, or one to a line in a .txt file."
        )
    return table


def _with_empty_rows(content: str) -> list[Cells]:
    """A table of one column. There `""` is a row, though a blank line is not."""
    rows = table_in(re.sub(r'(?m)^""$', _EMPTY, content), ONE_COLUMN)
    # Within a text of several lines, it stands for a quotation mark.
    return [["" if cell == _EMPTY else cell.replace(_EMPTY, '"')] for (cell,) in rows]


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
    in_json = path.suffix.lower() == ".json"
    one_chat = len(found) == 1 and not in_json and are_chats(found)
    if len(found) == 1 and isinstance(found[0], list) and not one_chat:
        found = found[0]
    elif in_json and len(found) == 1 and isinstance(found[0], dict) and not are_chats(found):
        raise InputError(f"{path} holds one object. Save a list of texts, or of objects with one.")
    return [each if isinstance(each, dict) else {"text": each} for each in found]
