"""Where a delimited file's rows begin, and what its columns are called."""

from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from twinlens.errors import InputError
from twinlens.lens.io.dialect import Cells, Dialect, is_comment, is_missing
from twinlens.lens.io.ids import may_name_an_id

_FEWEST_RISING = 8


def find_header(dialect: Dialect, stated: bool | None, path: Path) -> tuple[int, Cells]:
    """How many rows of the sample stand above the data, and the columns' names if there are any."""
    rows = dialect.sample
    start = next((n for n in range(len(rows)) if _begins_data(dialect, rows[n:])), len(rows))
    # Of a header and a line of units below it, the header has the more names.
    above = [_names(row, dialect) for row in rows[:start][:-3:-1] if stated is not False]
    names = max(above, key=lambda names: len(set(names)), default=[])
    may_follow = stated is not False and (not names or is_comment(rows[start - 1][0]))
    if may_follow and rows[start + 1 :] and (stated or _heads(dialect, rows[start], path)):
        names, start = _names(rows[start], dialect), start + 1
        if over_fractions(dialect, rows[start]):
            raise InputError(f"{path} has a second header. Keep one.")
    if start == len(rows):
        raise InputError(f"{path} has a header and no rows. Save it again.")
    return start, [name.strip() for name in names]


def _begins_data(dialect: Dialect, rows: Sequence[Cells]) -> bool:
    """A title such as `Layer 3, run 2` is half numbers too, but a header stands below it."""
    own, following = rows[0], next((row for row in rows[1:] if not is_comment(row[0])), rows[0])
    worded = None in dialect.read(own) or len(own) != dialect.width
    above_header = worded and not dialect.is_row(following) and _names(following, dialect)
    return dialect.is_row(own) and not above_header


def _names(cells: Cells, dialect: Dialect) -> Cells:
    """The columns' names, if this line could hold them."""
    if is_comment(cells[0]):
        if dialect.delimiter == " ":  # a comment's words may be as many as the columns by chance
            return []
        cells = [cells[0].lstrip("#%/ "), *cells[1:]]
    firsts = dialect.columns[0]
    row_names = 0 not in dialect.numbers or len(set(filter(str.isdecimal, firsts))) == len(firsts)
    if len(cells) == dialect.width - 1 and row_names:  # R gives those no heading
        cells = ["", *cells]
    after_index = list(dropwhile(lambda name: not name, cells))
    padded_title = 2 * after_index.count("") >= max(len(after_index), 3)
    return cells if len(cells) == dialect.width and not padded_title else []


def _heads(dialect: Dialect, cells: Cells, path: Path) -> bool:
    """Whether the first line of numbers names the columns, as `0,1,2` or `,3,17,42` does."""
    if not (cells := _names(cells, dialect)):
        return False
    values = dict(zip(dialect.numbers, dialect.read(cells), strict=True))
    units = [value for value in values.values() if value is not None]
    whole = sum(cells[column].strip().isdecimal() for column in values) == len(units)
    distinct, fractions = len(set(units)) == len(units), over_fractions(dialect, cells)
    rising = len(units) >= _FEWEST_RISING and units == sorted(units)
    if not (fractions or (distinct and (whole or rising))):
        return False
    worded = any(x is None and cells[c] and not is_missing(cells[c]) for c, x in values.items())
    counting = len(units) > 1 and any(units == [*range(n, n + len(units))] for n in (0, 1))
    if worded or may_name_an_id(cells[0]) or (counting and fractions):
        return True
    raise InputError(
        f"In {path}, the line that begins {dialect.delimiter.join(cells[:4])!r} may be a header "
        "that numbers the columns, or the first row. Pass --header or --no-header."
    )


def over_fractions(dialect: Dialect, cells: Cells) -> bool:
    """Whether it has several whole numbers, not all the same, where the rows have fractions."""
    own = [
        cells[column].strip()
        for column in (dialect.numbers if len(cells) == dialect.width else ())
        if {dialect.decimal in x for x in dialect.columns[column][-10:] if x != cells[column]}
        == {True}
    ]
    return all(map(str.isdecimal, own)) and len(set(own)) > 1
