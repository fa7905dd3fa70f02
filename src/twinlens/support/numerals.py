"""Writing numbers so that rounding never changes how they compare."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import combinations

Notation = Callable[[float, int], str]
"""It writes a number with so many digits more than usual."""

_MOST_EXTRA_DIGITS = 17


def faithfully(
    values: Sequence[float], notation: Notation, landmarks: Sequence[float] = ()
) -> list[str]:
    """Write the values with the fewest extra digits that keep their order, both among themselves
    and against each landmark, such as 0 or a limit. Only numbers that are equal look equal."""
    if not all(map(math.isfinite, values)):
        return [notation(value, 0) for value in values]
    marks = [Decimal(in_full(mark)) for mark in landmarks]
    exact = [in_full(value) for value in values]
    true_order = _order([*map(_read, exact), *marks])
    for extra in range(_MOST_EXTRA_DIGITS + 1):
        texts = [notation(value, extra) for value in values]
        if _order([*map(_read, texts), *marks]) == true_order:
            return texts
    return exact


def _order(values: Sequence[Decimal]) -> list[tuple[bool, bool]]:
    return [(a < b, a > b) for a, b in combinations(values, 2)]


def _read(text: str) -> Decimal:
    if text.endswith("%"):
        return Decimal(text.removesuffix("%")).scaleb(-2)
    return Decimal(text)


def in_full(value: float) -> str:
    """The shortest text that reads back as exactly this number."""
    short = f"{value:z.12g}"
    return short if float(short) == value else repr(float(value))


def significant(value: float, digits: int, landmarks: Sequence[float] = ()) -> str:
    """With at least so many significant digits."""
    return faithfully([value], lambda x, extra: f"{x:z.{digits + extra}g}", landmarks)[0]


def whole_percent(share: float) -> str:
    """For a rough share. It is 0% only if it is none, and 100% only if it is all."""
    text = f"{share:z.0%}"
    if text == "0%" and share != 0:
        return "under 1%"
    if text == "100%" and not math.isclose(share, 1, rel_tol=1e-11):
        return "over 99%" if share < 1 else "over 100%"
    return text
