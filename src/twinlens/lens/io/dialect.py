"""Which delimiter and decimal mark make a file's first lines a table of numbers.

Each pair is tried. Where two fit and give different numbers, the user is asked.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinlens.errors import InputError

_MISSING = {"na", "n/a", "nan", "null", "none", "-", "?", "#n/a", "<na>"}
_TYPOGRAPHY = str.maketrans("−dD", "-ee", "\u00a0\u202f'’\x1a")

Cells = list[str]


@dataclass(frozen=True)
class TextOptions:
    """What the user says about a file. Whatever is None is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None


def to_number(cell: str, decimal: str) -> float | None:
    """Digits may be grouped in threes. pandas' `thousands` would read `0.5` as 5."""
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
    """Or only Excel's hint of the delimiter."""
    return line.strip(' \t\n,;|"\x1a\u00a0') in ("", "sep=")


def is_comment(line: str) -> bool:
    """Unless it is a row. A spreadsheet's `#DIV/0!` or `#N/A` always is."""
    return bool(re.match(r'"?(#(?!N/A|[A-Z/0]+[!?])|%|//)', line))


def records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, Cells]]:
    """Each row that is not blank, with the number of the line that it ends on."""
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if not is_blank("".join(cells)))


class Dialect:
    """One way to read a file, tried on its first lines."""

    def __init__(self, lines: Sequence[str], delimiter: str, decimal: str) -> None:
        self.delimiter, self.decimal = delimiter, decimal
        self.sample = [cells for _, cells in records(lines, delimiter)]
        rows = [cells for cells in self.sample if not is_comment(cells[0])] or self.sample or [[""]]
        rows = rows[len(rows) // 2 :]
        self.width = Counter(map(len, rows)).most_common(1)[0][0]
        self.columns = list(zip(*(row for row in rows if len(row) == self.width), strict=True))
        """Of the rows that are low in the sample, past any titles."""
        self.numbers: dict[int, list[float | None]] = {}
        """The values of those columns that are mostly numbers."""
        read = ""
        for column, cells in enumerate(self.columns):
            filled = [cell for cell in cells if cell.strip()]
            values = [to_number(cell, decimal) for cell in filled]
            if filled and 2 * values.count(None) <= len(filled) + sum(map(is_missing, filled)):
                self.numbers[column] = values
                read += "".join(filled)
        self.merit = _digits(read) / max(_digits("".join(map("".join, rows))), 1)
        """The share of the digits that lie in columns of numbers."""

    def read(self, cells: Cells) -> list[float | None]:
        """A row's values in the columns of numbers; or in all, if it has too few or too many."""
        columns = self.numbers if len(cells) == self.width else range(len(cells))
        return [to_number(cells[column], self.decimal) for column in columns]

    def is_row(self, cells: Cells) -> bool:
        """Whether a line is meant as data, even if it is damaged: it is half numbers."""
        if is_comment(cells[0]) and (0 in self.numbers or len(cells) != self.width):
            return False
        values = self.read(cells)
        found = len(values) - values.count(None)
        if len(cells) != self.width:
            return 2 * found > max(len(cells), self.width)
        absent = bool(cells[0]) and all(is_missing(cells[column]) for column in self.numbers)
        return absent or 2 * found >= len(values)


def _digits(text: str) -> int:
    return sum(map(text.count, "0123456789"))


def find_dialect(lines: Sequence[str], saved: TextOptions, path: Path) -> Dialect:
    if all(map(is_blank, lines)):
        raise InputError(f"{path} is empty. Save one row of numbers for each example.")
    tried = [
        Dialect(lines, delimiter, decimal)
        for delimiter in saved.delimiter or "\t;|, "
        for decimal in saved.decimal or ".,"
    ]
    if not (most := max(each.merit for each in tried)):
        raise InputError(f"{path} is not a table of numbers. If it is, name its --delimiter.")
    # Unlike the other delimiters, a comma or a space may also be part of a number or a name.
    sure = [x for x in tried if x.delimiter not in ", " and x.width > 1 and x.merit >= most / 2]
    most = max(each.merit for each in sure or tried)
    best = [each for each in sure or tried if each.merit == most]
    if saved.decimal == ",":
        best = [each for each in best if each.delimiter != ","] or best
    first, *others = [each for each in best if _splits_for_certain(each)] or best
    commas = any("," in "".join(cells) for each in (first, *others) for cells in each.columns)
    if commas and any([*each.numbers.values()] != [*first.numbers.values()] for each in others):
        raise InputError(
            f"{path} can be read in two ways: on line {len(lines)}, the comma in "
            f"{lines[-1].strip()[:40]!r} may or may not be a decimal mark. "
            "Pass --decimal , if it is, or --decimal . if it is not."
        )
    return first


def _splits_for_certain(dialect: Dialect) -> bool:
    """`1,5` may be one number, unless it stands below `a,b`."""
    if dialect.delimiter != "," or dialect.width != 2:
        return dialect.width > 1
    return len(top := dialect.sample[0]) == 2 and None in dialect.read(top)
