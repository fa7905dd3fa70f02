"""Which delimiter and decimal mark make a file's first lines a table of numbers.

Each pair is tried. Where two fit and give different numbers, the user is asked.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from pathlib import Path

from twinlens.errors import InputError

_SECOND_USE = ", "
"""Unlike the other delimiters, these also occur inside numbers and names."""
_MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?", "#n/a", "<na>"}
_TYPOGRAPHY = str.maketrans("−dD", "-ee", "\u00a0\u202f'’")

Cells = list[str]


@dataclass(frozen=True)
class TextOptions:
    """What the user says about a file. Whatever is None is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None


def to_number(cell: str, decimal: str) -> float | None:
    """For the cells that pandas leaves as text. Its `thousands` would read `0.5` as 5."""
    text, group = cell.translate(_TYPOGRAPHY).strip(), "," if decimal == "." else "."
    if group in text or " " in text:
        if not re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group} ]\d{{3}})+([{decimal}]\d+)?", text):
            return None
        text = text.replace(group, "").replace(" ", "")
    try:
        return None if "_" in text or is_missing(text) else float(text.replace(",", "."))
    except ValueError:
        return None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_blank(line: str) -> bool:
    return not line.strip(' \t\n,;|"\x1a\u00a0')


def is_comment(line: str) -> bool:
    """Unless it is a row. A spreadsheet's `#DIV/0!` or `#N/A` always is."""
    return bool(re.match(r'"?(#(?!N/A|[A-Z/0]+[!?])|%|//)', line))


def records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, Cells]]:
    """Each row that is not blank, with the number of the line that it begins on."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    reader, begins = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if not is_blank("".join(cells)):
            yield begins, cells
        begins = reader.line_num + 1


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str
    sample: list[tuple[int, Cells]]

    @cached_property
    def body(self) -> list[Cells]:
        """The rows of the usual width that are low in the sample, past any titles."""
        rows = [cells for _, cells in self.sample if not is_comment(cells[0])]
        rows = rows or [cells for _, cells in self.sample] or [[""]]
        rows = rows[len(rows) // 2 :]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        return [cells for cells in rows if len(cells) == width]

    @cached_property
    def numbers(self) -> list[list[float | None]]:
        """Those rows' values, column by column."""
        columns = zip(*self.body, strict=True)
        return [[to_number(cell, self.decimal) for cell in column] for column in columns]

    @cached_property
    def kinds(self) -> list[str]:
        """For each column, what most of its cells are: `number`, `text` or `empty`."""
        kinds = []
        for cells, values in zip(zip(*self.body, strict=True), self.numbers, strict=True):
            found = len(values) - values.count(None)
            words = sum(not is_missing(cell) for cell in cells) - found
            kind = "number" if found >= words else "text"
            kinds.append(kind if any(cell.strip() for cell in cells) else "empty")
        return kinds

    @cached_property
    def merit(self) -> float:
        """The share of the sample's digits that lie in columns of numbers."""
        digits = read = 0
        for _, cells in self.sample[len(self.sample) // 2 :]:
            fits = len(cells) == len(self.kinds)
            for cell, kind in zip(cells, self.kinds if fits else repeat("text"), strict=False):
                count = sum(map(cell.count, "0123456789"))
                number = kind == "number" and to_number(cell, self.decimal) is not None
                digits, read = digits + count, read + (count if number else 0)
        return read / max(digits, 1)

    def read(self, cells: Cells) -> list[float | None]:
        """A row's values in the columns of numbers."""
        pairs = zip(cells, self.kinds, strict=False)
        return [to_number(cell, self.decimal) for cell, kind in pairs if kind == "number"]

    def is_row(self, cells: Cells) -> bool:
        """Whether a line is meant as data, even if it is damaged: it is half numbers."""
        if is_comment(cells[0]) and not (self.kinds[0] == "text" and len(cells) == len(self.kinds)):
            return False
        if len(cells) != len(self.kinds):
            found = sum(to_number(cell, self.decimal) is not None for cell in cells)
            return found > max(len(cells) - found, len(self.kinds) // 2)
        own = [cell for cell, kind in zip(cells, self.kinds, strict=True) if kind == "number"]
        marked = sum(bool(cell.strip()) and is_missing(cell) for cell in own)
        values = self.read(cells)
        units = self.kinds[0] == "text" and not cells[0].strip()  # a line of dashes, with no id
        return (marked == len(own) and not units) or 2 * (len(values) - values.count(None)) >= len(
            values
        )


def find_dialect(lines: Sequence[str], saved: TextOptions, path: Path) -> Dialect:
    stated = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    if all(map(is_blank, lines[1:] if stated else lines)):
        raise InputError(f"{path} is empty. Save one row of numbers for each example.")
    delimiters = saved.delimiter or (stated[1] if stated else "\t;|, ")
    tried = [
        Dialect(delimiter, decimal, sample)
        for delimiter in delimiters
        for sample in [list(records(["\n", *lines[1:]] if stated else lines, delimiter))]
        for decimal in saved.decimal or ".,"
    ]
    if not (most := max(each.merit for each in tried)):
        raise InputError(f"{path} is not a table of numbers. If it is, name its --delimiter.")
    sure = [
        each
        for each in tried
        if each.delimiter not in _SECOND_USE and len(each.kinds) > 1 and each.merit >= most / 2
    ]
    most = max(each.merit for each in sure or tried)
    best = [each for each in sure or tried if each.merit == most]
    if saved.decimal == ",":
        best = [each for each in best if each.delimiter != ","] or best
    first, *others = [each for each in best if _splits_for_certain(each)] or best
    commas = any("," in cell for each in (first, *others) for row in each.body for cell in row)
    if commas and any(_values(other) != _values(first) for other in others):
        number, cells = first.sample[-1]
        raise InputError(
            f"{path} can be read in two ways: on line {number}, the comma in "
            f"{first.delimiter.join(cells)[:40]!r} may or may not be a decimal mark. "
            "Pass --decimal , if it is, or --decimal . if it is not."
        )
    return first


def _splits_for_certain(dialect: Dialect) -> bool:
    """`1,5` may be one number, unless it stands below `a,b`."""
    width, top = len(dialect.kinds), dialect.sample[0][1]
    if dialect.delimiter != "," or width != 2:
        return width > 1
    return len(top) == 2 and None in dialect.read(top)


def _values(dialect: Dialect) -> list[list[float | None]]:
    pairs = zip(dialect.numbers, dialect.kinds, strict=True)
    return [column for column, kind in pairs if kind == "number"]
