"""Working out how a delimited file was saved, from its first lines. It never picks between two
readings that both fit.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinlens.errors import InputError
from twinlens.lens.sources.files.ids import names_an_id

DELIMITERS = "\t;,| "
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?", "#n/a"}
_SIGNS = str.maketrans({"−": "-", "\u00a0": None, "\u202f": None, "'": None, "’": None})
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ]\d{{3}})+)([{decimal}]\d+|\.)?|[{decimal}]\d+)"
        r"([ed][+-]?\d+)?|[+-]?inf(inity)?",
        re.IGNORECASE,
    )
    for decimal, group in (".,", ",.")
}

Line = tuple[int, str]
Cells = tuple[int, list[str]]
"""Cells, with the number of the line that they begin on."""


@dataclass(frozen=True)
class Saved:
    """What the user says about a file. Whatever is None is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None


def to_number(cell: str, decimal: str) -> float | None:
    text = cell.translate(_SIGNS).strip()
    if not _NUMBER[decimal].fullmatch(text):
        return None
    text = text.replace("," if decimal == "." else ".", "").replace(" ", "")
    return float(text.replace(",", ".").lower().replace("d", "e"))


def is_blank(line: str) -> bool:
    return not line.strip(' \t\n,;|"\x1a\u00a0')


def is_comment(line: str) -> bool:
    """A spreadsheet's `#DIV/0!` or `#N/A` begins a row of data, not a comment."""
    return bool(re.match(r'"?(#(?!N/A|[A-Z/0]+[!?])|%|//)', line))


def split(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\n\x1a")
    if delimiter == " ":
        line = line.replace("\t", " ").strip(" ")
    if '"' in line:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return list(filter(None, line.split(" "))) if delimiter == " " else line.split(delimiter)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str
    kinds: tuple[str, ...]
    """For each column: `number`, `text` or `empty`."""
    first_line: int
    names: tuple[str, ...]
    """The header's cells, or none."""

    def records(self, lines: Iterable[Line]) -> Iterator[Cells]:
        for number, line in lines:
            if number >= self.first_line and not is_blank(line) and not is_comment(line):
                yield number, split(line, self.delimiter)


def _kind(cell: str, decimal: str) -> str:
    if cell.strip().lower() in _MISSING:
        return "empty"
    return "text" if to_number(cell, decimal) is None else "number"


@dataclass(frozen=True)
class _Reading:
    delimiter: str
    decimal: str
    records: list[Cells]
    kinds: tuple[str, ...]

    @staticmethod
    def attempt(lines: Sequence[Line], delimiter: str, decimal: str) -> "_Reading":
        """Each column's kind is that of most of its cells, low in the sample, past any titles."""
        records = [(number, split(line, delimiter)) for number, line in lines]
        body = [cells for _, cells in records[len(records) // 2 :]]
        count = Counter(map(len, body)).most_common(1)[0][0]
        kinds = []
        for column in zip(*(cells for cells in body if len(cells) == count), strict=True):
            found = Counter(_kind(cell, decimal) for cell in column)
            kind = "number" if found["number"] >= found["text"] else "text"
            kinds.append(kind if any(cell.strip() for cell in column) else "empty")
        return _Reading(delimiter, decimal, records, tuple(kinds))

    def fits(self, cells: list[str]) -> bool:
        return len(cells) == len(self.kinds) and all(
            _kind(cell, self.decimal) == "number"
            for cell, kind in zip(cells, self.kinds, strict=True)
            if kind == "number"
        )

    @property
    def merit(self) -> tuple[bool, int, int]:
        """Some numbers; then as little text as can be; then as many lines that fit."""
        fitting = sum(self.fits(cells) for _, cells in self.records)
        mostly = "number" in self.kinds and 2 * fitting >= len(self.records) // 2
        return mostly, -max(1, self.kinds.count("text")), fitting

    @property
    def last_numbers(self) -> list[list[float | None]]:
        rows = (cells for _, cells in self.records[-20:] if self.fits(cells))
        return [[to_number(cell, self.decimal) for cell in cells if cell.strip()] for cells in rows]


def sniff(lines: Sequence[Line], saved: Saved, path: Path) -> Dialect:
    plain = [(number, line) for number, line in lines if not is_comment(line)]
    delimiters = [saved.delimiter] if saved.delimiter else list(DELIMITERS)
    if plain and (stated := re.fullmatch(r'"?sep=(.)"?\s*', plain[0][1])):
        plain, delimiters = plain[1:], [saved.delimiter or stated[1]]
    if not plain:
        raise InputError(f"{path} is empty. Save one row of numbers for each example.")
    decimals = [saved.decimal] if saved.decimal else [".", ","]
    readings = [_Reading.attempt(plain, each, mark) for each in delimiters for mark in decimals]
    merits = [reading.merit for reading in readings]
    if not max(merits)[0]:
        raise InputError(f"{path} is not a table of numbers. If it is, name its --delimiter.")
    best = [
        reading for reading, merit in zip(readings, merits, strict=True) if merit == max(merits)
    ]
    return _with_header(_only_reading(best, saved, path), lines, saved, path)


def _only_reading(best: list[_Reading], saved: Saved, path: Path) -> _Reading:
    # Without a comma in any number, a point is a decimal point.
    sample = " ".join(" ".join(cells) for reading in best for _, cells in reading.records[-20:])
    if "," not in sample or saved.decimal:
        best = [reading for reading in best if reading.decimal == (saved.decimal or ".")] or best
    if saved.decimal == ",":
        best = [reading for reading in best if reading.delimiter != ","] or best
    for reading in best:  # `a,b` above `1,5` shows that the comma parts two columns
        top = reading.records[0][1]
        if (
            reading.delimiter == ","
            and len(top) == len(reading.kinds) > 1
            and not reading.fits(top)
        ):
            return reading
    most = min(reading.kinds.count("text") for reading in best)
    best = [reading for reading in best if reading.kinds.count("text") == most]
    # Unlike a comma or a space, the other delimiters have no second use.
    sure = [each for each in best if each.delimiter not in ", " and len(each.kinds) > 1]
    commas = [each for each in best if each.delimiter == "," and len(each.kinds) > 2]
    first, *others = sure or commas or best
    if any(other.last_numbers != first.last_numbers for other in others):
        number, cells = first.records[-1]
        raise InputError(
            f"{path} can be read in two ways: on line {number}, the comma in "
            f"{first.delimiter.join(cells)[:40]!r} may or may not be a decimal mark. "
            "Pass --decimal , if it is, or --decimal . if it is not."
        )
    return first


def _with_header(reading: _Reading, lines: Sequence[Line], saved: Saved, path: Path) -> Dialect:
    """The data begin at the first line that is half numbers. A header is the line before it."""
    records, width = reading.records, len(reading.kinds)

    def looks_like_data(cells: list[str]) -> bool:
        kinds = [_kind(cell, reading.decimal) for cell in cells]
        if len(cells) != width:
            return kinds.count("number") > max(kinds.count("text"), width // 2)
        right = sum(a == b == "number" for a, b in zip(kinds, reading.kinds, strict=True))
        return 2 * right >= reading.kinds.count("number")

    start = next(index for index, (_, cells) in enumerate(records) if looks_like_data(cells))
    above = [line for number, line in lines if number < records[start][0]]
    names = split(above[-1].lstrip("#%/ "), reading.delimiter) if above else []
    named = len(names) in (width, width - 1) and not is_comment(above[-1]) if above else False
    if not named and (
        saved.header or (saved.header is None and _numbers_columns(reading, start, path))
    ):
        names, start = records[start][1], start + 1
    if start == len(records):
        raise InputError(f"{path} has a header and no rows. Save it again.")
    if len(names) == width - 1 and reading.kinds[0] == "text":  # R gives its row names no heading
        names = ["", *names]
    titled = 2 * sum(not name.strip() for name in names) > width  # a title, padded with delimiters
    names = names if len(names) == width and not titled and saved.header is not False else []
    return Dialect(
        reading.delimiter, reading.decimal, reading.kinds, records[start][0], tuple(names)
    )


def _numbers_columns(reading: _Reading, start: int, path: Path) -> bool:
    """Whether the first line is `0,1,2,…`, which is how pandas heads columns that have no names."""
    number, cells = reading.records[start]
    cells = [cell.strip() for cell in cells]
    labelled = names_an_id(cells[0]) and len(cells) > 1
    counted = list(filter(None, cells[labelled:]))
    if not any(counted == [str(n + first) for n in range(len(counted))] for first in (0, 1)):
        return False
    below = [cell for _, row in reading.records[start + 1 :] for cell in row]
    if labelled or (len(counted) > 1 and any(reading.decimal in cell for cell in below)):
        return True
    raise InputError(
        f"In {path}, line {number} may be a header that numbers the columns, or the first row. "
        "Pass --header or --no-header."
    )
