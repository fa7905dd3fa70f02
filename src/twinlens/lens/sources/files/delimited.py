"""A table of numbers in a text file, however it was saved. pandas reads it, a piece at a time."""

import csv
import gzip
import io
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, counted
from twinlens.lens.sources.features import ColumnChoice, Table
from twinlens.lens.sources.files.binary_readers import FileOptions, Named
from twinlens.lens.sources.files.dialect import (
    Dialect,
    find_dialect,
    is_blank,
    is_comment,
    records,
    to_number,
)
from twinlens.lens.sources.files.header import Header, find_header
from twinlens.lens.sources.files.memmap import PIECE_BYTES, check_unpacked, mapped
from twinlens.lens.sources.ids import is_unnamed, may_name_an_id, names_an_id
from twinlens.lens.subjects import UNNAMED
from twinlens.support.text import as_text

_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 50_000
_VALUES_AT_ONCE = 2**17
_EXACT_DIGITS = 15
_LISTED = re.compile(r"\[\s*-?\d*\.\d[\d.e+-]*[, ]+-?\d")
_WORD_VECTOR = re.compile(r'("[^ \t]*)((?:[ \t]+[-+.\deE]+){2,}\s*)')
_QUOTED = re.compile(r'"([^"]|"")*"')
# From 3.1 on, pandas always reads a number exactly, and warns if it is asked to.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACTLY: dict[str, Any] = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[Iterator[str]]:
    compressed = path.suffix.lower() == ".gz"
    with tempfile.TemporaryFile() if compressed else path.open("rb") as file:
        if compressed:
            with gzip.open(path) as packed:
                while piece := packed.read(PIECE_BYTES):
                    check_unpacked(path, file.tell() + len(piece))
                    file.write(piece)
            file.seek(0)
        with as_text(file, path, encoding) as text:
            yield map(_with_word_quoted, text)


def _with_word_quoted(line: str) -> str:
    """Files of word vectors have no quoting, so a word such as `"maybe` opens no cell."""
    if not (match := _WORD_VECTOR.fullmatch(line)) or _QUOTED.fullmatch(match[1]):
        return line
    return '"' + match[1].replace('"', '""') + '"' + match[2]


def read_delimited(path: Path, options: FileOptions) -> Named:
    with _opened(path, options.saved.encoding) as text:
        lines = _first_lines(text)
        if 2 * sum(bool(_LISTED.search(line)) for line in lines[-10:]) > len(lines[-10:]) > 0:
            raise InputError(f"{path} holds lists written as text. Save it as Parquet or .npy.")
        csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
        dialect = find_dialect(lines, options.saved, path)
        header = find_header(dialect, options.saved, path)
        names = _distinct_names(header.names or list(map(str, range(len(dialect.kinds)))))
        features = _numeric(dialect, names, options.columns)
        numeric = set(features)
        others: dict[int, list[str]] = {
            column: []
            for column, kind in enumerate(dialect.kinds)
            if column not in numeric and kind != "empty"
        }
        if not features:
            raise InputError(f"No column of {path} is a feature. Name them with --feature-column.")
        rows = _Rows(islice(chain(lines, text), header.first_line - 1, None), dialect)
        kept = [column for column in others if names[column] not in options.columns.ignored]

        def pieces() -> Iterator[np.ndarray]:
            for piece in rows.pieces(text_columns=others):
                for column in kept:
                    others[column] += piece[column].fillna("").tolist()
                yield _numbers(piece, features, dialect)

        try:
            values = mapped(pieces(), path)
        except (_BadRow, pd.errors.ParserError, pd.errors.ParserWarning):
            values = None
    if values is None:
        raise _first_fault(path, options.saved.encoding, dialect, header, features)

    for cells in others.values():
        last = cells[-1].strip() if cells else ""
        if (last.lower() in _SUMMARIES or last == "All") and len(set(cells)) == len(cells):
            raise InputError(f"{path} ends with a row called {cells[-1]!r}. Remove it.")
    if header.titles:
        options.notes.left_out.append(f"{counted(header.titles, 'line')} above the table")
    if rows.comments:
        options.notes.left_out.append(counted(rows.comments, "comment"))
    beside = {names[column]: cells for column, cells in others.items()}
    return {UNNAMED: Table(values, [names[c] for c in features], bool(header.names), beside)}


def _first_lines(text: Iterator[str]) -> list[str]:
    lines, filled, size = [], 0, 0
    for line in text:
        lines.append(line)
        if not is_blank(line) and not is_comment(line):
            filled, size = filled + 1, size + len(line)
        if filled >= _SAMPLE_LINES or (filled >= 12 and size > _SAMPLE_CHARACTERS):
            break
        if len(lines) >= 1000 * _SAMPLE_LINES:
            break
    return lines


def _distinct_names(names: Sequence[str]) -> list[str]:
    """As pandas makes them, except that an empty name marks an index only at the start."""
    leading = len(list(takewhile(lambda name: not name, names)))
    seen: Counter[str] = Counter()
    distinct = []
    for column, own in enumerate(names):
        name = own or (f"Unnamed: {column}" if column < leading else str(column))
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct


def _numeric(dialect: Dialect, names: Sequence[str], choice: ColumnChoice) -> list[int]:
    """The columns to read as numbers. Ids that a float would round are read as text."""
    numeric = []
    for column, (name, kind) in enumerate(zip(names, dialect.kinds, strict=True)):
        cells = [row[column].strip() for row in dialect.body]
        an_id = all(map(str.isdecimal, cells)) and (
            names_an_id(name) or (may_name_an_id(name) and max(map(len, cells)) > _EXACT_DIGITS)
        )
        aside = an_id or is_unnamed(name) or name in (*choice.ids, *choice.ignored)
        if name in choice.features or (kind == "number" and not aside):
            numeric.append(column)
    return numeric


class _BadRow(Exception):
    """pandas does not say on which line, so the file is then read again to find it."""


class _Rows(io.TextIOBase):
    """A file's lines of data, without blank rows and comments, for pandas to read."""

    def __init__(self, lines: Iterator[str], dialect: Dialect) -> None:
        self._lines, self._dialect, self.comments = lines, dialect, 0

    def read(self, size: int | None = -1) -> str:
        kept, length = [], 0
        for line in self._lines:
            if is_comment(line) and not _is_data(line, self._dialect):
                self.comments += 1
            elif not is_blank(line):
                kept.append(line)
                length += len(line)
            if length >= (size or 0) > 0:
                break
        return "".join(kept).removesuffix("\x1a")

    def pieces(self, text_columns: Iterable[int]) -> Iterator[pd.DataFrame]:
        """With one spare column, since pandas would drop or shift a cell too many."""
        dialect, width = self._dialect, len(self._dialect.kinds)
        with (
            warnings.catch_warnings(action="error", category=pd.errors.ParserWarning),
            pd.read_csv(
                self,
                sep=r"\s+" if dialect.delimiter == " " else dialect.delimiter,
                decimal=dialect.decimal,
                header=None,
                names=range(width + 1),
                index_col=False,
                dtype=dict.fromkeys(text_columns, object),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                low_memory=False,
                chunksize=max(256, _VALUES_AT_ONCE // width),
                **_EXACTLY,
            ) as reader,
        ):
            unused = [c for c, kind in enumerate([*dialect.kinds, "empty"]) if kind == "empty"]
            for piece in reader:
                if piece[unused].notna().any(axis=None):
                    raise _BadRow
                yield piece


def _is_data(line: str, dialect: Dialect) -> bool:
    """Such as the row of the token `##ing`."""
    return any(dialect.is_row(cells) for _, cells in records([line], dialect.delimiter))


def _numbers(piece: pd.DataFrame, features: Sequence[int], dialect: Dialect) -> np.ndarray:
    numbers = piece[features]
    plain = np.array([kind.kind in "iuf" for kind in numbers.dtypes])
    values = np.empty(numbers.shape)
    values[:, plain] = numbers if plain.all() else numbers.loc[:, plain]
    for column in np.flatnonzero(~plain).tolist():
        cells = map(str, piece[features[column]])
        values[:, column] = [to_number(cell, dialect.decimal) for cell in cells]
    if np.isnan(values).any():
        raise _BadRow
    return values


def _first_fault(
    path: Path, encoding: str | None, dialect: Dialect, header: Header, features: Sequence[int]
) -> InputError:
    unused = [column for column, kind in enumerate(dialect.kinds) if kind == "empty"]
    with _opened(path, encoding) as text, suppress(csv.Error):
        for line, cells in records(text, dialect.delimiter):
            if line < header.first_line or (is_comment(cells[0]) and not dialect.is_row(cells)):
                continue
            if len(cells) != len(dialect.kinds) or any(cells[c].strip() for c in unused):
                return InputError(
                    f"{path}, line {line} has {sum(map(bool, cells))} values, where other lines "
                    f"have {len(dialect.kinds) - len(unused)}. It may be cut: save it again."
                )
            for column in features:
                if to_number(cells[column], dialect.decimal) is None:
                    return InputError(
                        f"{path}, line {line}, column {column + 1}: {cells[column][:40]!r} is not "
                        "a number. Correct it, remove that row from every subject, or leave the "
                        "column out with --ignore-column."
                    )
    return InputError(f"{path} has a quotation mark that is never closed. Save it again.")
