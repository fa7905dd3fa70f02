"""A table of numbers in a text file, however it was saved. pandas reads it, a piece at a time."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from operator import not_
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import pandas as pd

from twinlens.errors import InputError, counted
from twinlens.lens.components import UNNAMED
from twinlens.lens.io.binary_readers import FileOptions, Named
from twinlens.lens.io.dialect import (
    Cells,
    Dialect,
    find_dialect,
    is_blank,
    is_comment,
    records,
    to_number,
)
from twinlens.lens.io.features import ColumnChoice, Table
from twinlens.lens.io.header import find_header, over_fractions
from twinlens.lens.io.ids import is_unnamed, may_name_an_id, names_an_id
from twinlens.lens.io.memmap import mapped
from twinlens.lens.notes import Notes
from twinlens.support.text import as_text

_SUMMARY = re.compile(r"(?i:(grand )?totals?|sum|mean|average)|All")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 50_000
_VALUES_AT_ONCE = 2**17
_EXACT_DIGITS = 15
_LISTED = re.compile(r"\[\s*-?\d*\.\d[\d.e+-]*[, ]+-?\d")
_WORD_VECTOR = re.compile(r'("[^ \t]*)((?:[ \t]+[-+.\deE]+){2,}\s*)')
# From 3.1 on, pandas always reads a number exactly, and warns if it is asked to.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACTLY: dict[str, Any] = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}


def read_delimited(path: Path, options: FileOptions) -> Named:
    with (
        gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file,
        as_text(cast(BinaryIO, file), path, options.saved.encoding) as decoded,
    ):
        lines = _first_lines(text := map(_with_word_quoted, decoded))
        last = [line for line in lines if not line.startswith(" ")][-10:]  # NumPy wraps its own
        if 2 * sum(bool(_LISTED.search(line)) for line in last) > len(last) > 0:
            raise InputError(f"{path} holds lists written as text. Save it as Parquet or .npy.")
        csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
        dialect = find_dialect(lines, options.saved, path)
        start, header = find_header(dialect, options.saved.header, path)
        names = _distinct_names(header or list(map(str, range(dialect.width))))
        numeric = [_is_feature(c, name, dialect, options.columns) for c, name in enumerate(names)]
        if not (features := np.flatnonzero(numeric).tolist()):
            raise InputError(f"No column of {path} is a feature. Name them with --feature-column.")
        others: dict[int, Cells] = {c: [] for c, own in enumerate(numeric) if not own}
        kept = [column for column in others if names[column] not in options.columns.ignored]

        body: Iterator[str] = chain(lines, text)
        if header:
            body = _with_one_header(body, lines, start, dialect, options.notes)

        def pieces() -> Iterator[np.ndarray]:
            for above, piece in _in_pieces(body, start, dialect):
                if (frame := _parsed(piece, numeric, dialect)) is None:
                    rows = _row_by_row(piece, above, features, dialect, path, options.notes)
                    frame = pd.DataFrame(list(rows), columns=range(dialect.width))
                for column in kept:
                    others[column] += frame[column].tolist()
                yield frame[features].to_numpy(float)

        values = mapped(pieces(), path)

    for cells in filter(None, others.values()):
        if _SUMMARY.fullmatch(cells[-1].strip()) and len(set(cells)) == len(cells):
            raise InputError(f"{path} ends with a row called {cells[-1]!r}. Remove it.")
    if titles := start - bool(header):
        options.notes.left_out["titles"] = f"{counted(titles, 'line')} above the table"
    beside = {names[c]: cells for c, cells in others.items() if any(cells) or c not in kept}
    return {UNNAMED: Table(values, [names[c] for c in features], bool(header), beside)}


def _with_word_quoted(line: str) -> str:
    """Files of word vectors have no quoting, so a word such as `"maybe` opens no cell."""
    if not (match := _WORD_VECTOR.fullmatch(line)) or re.fullmatch(r'"([^"]|"")*"', match[1]):
        return line
    return '"' + match[1].replace('"', '""') + '"' + match[2]


def _first_lines(text: Iterator[str]) -> list[str]:
    lines, filled, size = [], 0, 0
    for line in islice(text, 1000 * _SAMPLE_LINES):
        lines.append(line)
        if not is_blank(line) and not is_comment(line):
            filled, size = filled + 1, size + len(line)
        if filled >= _SAMPLE_LINES or (filled >= 12 and size > _SAMPLE_CHARACTERS):
            break
    return lines


def _distinct_names(names: Sequence[str]) -> list[str]:
    """An empty name marks an index only at the start."""
    index = [f"Unnamed: {column}" for column, _ in enumerate(takewhile(not_, names))]
    counts, others = Counter(names), list(enumerate(names))[len(index) :]
    return index + [name if name and counts[name] == 1 else f"{name}.{c}" for c, name in others]


def _is_feature(column: int, name: str, dialect: Dialect, choice: ColumnChoice) -> bool:
    """Whether to read it as numbers. Ids that a float would round are kept as text."""
    if name in choice.names or column not in dialect.numbers:
        return name in choice.features
    cells = dialect.columns[column]
    an_id = names_an_id(name) or (may_name_an_id(name) and max(map(len, cells)) > _EXACT_DIGITS)
    return not (is_unnamed(name) or (an_id and all(map(str.isdecimal, cells))))


def _with_one_header(
    lines: Iterator[str], first: list[str], start: int, dialect: Dialect, notes: Notes
) -> Iterator[str]:
    """A file that was appended to has its header again above each batch. Those are made blank."""
    *_, (at, cells) = islice(records(first, dialect.delimiter), start)
    could_be_a_row = dialect.is_row(cells) and not over_fractions(dialect, cells)
    for number, line in enumerate(lines, 1):
        if again := line == first[at - 1] and number > at and not could_be_a_row:
            notes.left_out["headers"] = "the header where it comes again"
        yield "\n" if again else line


def _in_pieces(
    lines: Iterator[str], start: int, dialect: Dialect
) -> Iterator[tuple[int, list[str]]]:
    """The lines after so many rows, some at a time, with the number of lines above them."""
    above = max((line for line, _ in islice(records(lines, dialect.delimiter), start)), default=0)
    while piece := list(islice(lines, size := max(256, _VALUES_AT_ONCE // dialect.width))):
        quotes = "".join(piece).count('"')  # if odd, a cell of several lines may go on
        while quotes % 2 and len(piece) < 2 * size and (line := next(lines, "")):
            piece.append(line)
            quotes += line.count('"')
        yield above, piece
        above += len(piece)


def _parsed(lines: list[str], numeric: Sequence[bool], dialect: Dialect) -> pd.DataFrame | None:
    """None unless every line is a plain row."""
    with suppress(ValueError):
        frame: pd.DataFrame = pd.read_csv(
            io.StringIO("".join(lines)),
            sep=r"\s+" if dialect.delimiter == " " else dialect.delimiter,
            decimal=dialect.decimal,
            header=None,
            dtype={column: float if own else object for column, own in enumerate(numeric)},
            na_filter=False,
            skipinitialspace=True,
            **_EXACTLY,
        )
        if frame.shape[1] == dialect.width and not frame.isna().any(axis=None):
            return frame
    return None


def _row_by_row(
    lines: list[str], above: int, features: list[int], dialect: Dialect, path: Path, notes: Notes
) -> Iterator[list[Any]]:
    """Slower, but it passes over comments, reads grouped digits, and says which line is wrong."""
    for line, cells in records(lines, dialect.delimiter):
        if is_comment(cells[0]) and not dialect.is_row(cells):
            notes.left_out["comments"] = "comments"
            continue
        if len(cells) != dialect.width:
            raise InputError(
                f"{path}, line {above + line} has {len(cells)} values, where other lines have "
                f"{dialect.width}. It may be cut, or end a quotation begun above: save it again."
            )
        row: list[Any] = list(cells)
        for column in features:
            row[column] = to_number(cells[column], dialect.decimal)
            if row[column] is None:
                raise InputError(
                    f"{path}, line {above + line}, column {column + 1}: {cells[column][:40]!r} is "
                    "not a number. Correct it, remove that row from every subject, or leave the "
                    "column out with --ignore-column."
                )
        yield row
