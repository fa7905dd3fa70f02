"""A table of numbers in a text file, however it was saved."""

import gzip
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.sources.arrays import Identified
from twinlens.lens.sources.files.dialect import Cells, Dialect, Saved, is_blank, sniff, to_number
from twinlens.lens.sources.files.ids import names_an_id, with_ids
from twinlens.lens.sources.files.memmap import PIECE_BYTES, check_unpacked, mapped
from twinlens.support.text import as_text

_SUMMARIES = ("total", "totals", "sum", "mean", "average")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 50_000


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    compressed = path.suffix.lower() == ".gz"
    with tempfile.TemporaryFile() if compressed else path.open("rb") as file:
        if compressed:
            with gzip.open(path) as packed:
                while piece := packed.read(PIECE_BYTES):
                    check_unpacked(path, file.tell() + len(piece))
                    file.write(piece)
            file.seek(0)
        with as_text(file, path, encoding) as text:
            yield text


def read_delimited(path: Path, saved: Saved) -> np.ndarray | Identified:
    with _opened(path, saved.encoding) as text:
        lines = ((number, line) for number, line in enumerate(text, start=1) if not is_blank(line))
        sample = list(islice(lines, 12))
        while len(sample) < _SAMPLE_LINES and sum(len(s) for _, s in sample) < _SAMPLE_CHARACTERS:
            if not (more := list(islice(lines, 4))):
                break
            sample += more
        dialect = sniff(sample, saved, path)
        id_column, features = _roles(dialect, path)
        ids: list[str] = []
        records = _checked(dialect.records(chain(sample, lines)), dialect, path, id_column, ids)
        size = max(1, 2**18 // len(features))
        pieces = iter(lambda: list(islice(records, size)), [])
        values = mapped((_numbers(piece, features, dialect, path) for piece in pieces), path)

    if ids and ids[-1].strip().lower() in _SUMMARIES:
        raise InputError(f"{path} ends with a row called {ids[-1]!r}, not an example. Remove it.")
    return with_ids(values, None if id_column is None else ids)


def _roles(dialect: Dialect, path: Path) -> tuple[int | None, list[int]]:
    """The column that holds the ids, if there is one, and those that hold features."""
    filled = [column for column, kind in enumerate(dialect.kinds) if kind != "empty"]
    text = [column for column in filled if dialect.kinds[column] == "text"]
    names = dict(enumerate(dialect.names))
    named = [c for c in filled if c in names and names_an_id(names[c]) and (names[c] or c == 0)]
    features = [column for column in filled if column not in (*text, *named)]
    if len(text) > 1 or not features:
        shown = (dialect.names[column] if dialect.names else column + 1 for column in text or named)
        raise InputError(
            f"In {path}, these columns are not features: {listing(shown)}. A table may have one "
            "column of ids, and the rest must be numbers. Remove the others."
        )
    return next(iter(text or named[::-1]), None), features


def _checked(
    records: Iterable[Cells], dialect: Dialect, path: Path, id_column: int | None, ids: list[str]
) -> Iterator[Cells]:
    unused = [column for column, kind in enumerate(dialect.kinds) if kind == "empty"]
    for number, cells in records:
        if len(cells) != len(dialect.kinds) or any(cells[column].strip() for column in unused):
            raise InputError(
                f"{path}, line {number} has {sum(map(bool, cells))} values, where other lines have "
                f"{len(dialect.kinds) - len(unused)}. It may be cut: save it again."
            )
        if id_column is not None:
            ids.append(cells[id_column])
        yield number, cells


def _numbers(records: list[Cells], features: list[int], dialect: Dialect, path: Path) -> np.ndarray:
    rows = [[cells[column] for column in features] for _, cells in records]
    if dialect.decimal == ".":
        with suppress(ValueError):  # the usual case, and ten times faster
            if not np.isnan(values := np.array(rows, dtype=np.float64)).any():
                return values
    parsed = [[to_number(cell, dialect.decimal) for cell in row] for row in rows]
    for (number, _), row, found in zip(records, rows, parsed, strict=True):
        if None in found:
            place = found.index(None)
            raise InputError(
                f"{path}, line {number}, column {features[place] + 1}: {row[place][:40]!r} is not "
                "a number. Correct it, or remove that row from every subject."
            )
    return np.array(parsed, dtype=np.float64)
