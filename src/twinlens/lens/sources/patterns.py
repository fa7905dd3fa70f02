"""Choosing layers by name or pattern, and putting names in their natural order."""

import difflib
import re
from collections.abc import Iterable, Sequence

from twinlens.errors import InputError, listing


def natural(name: str) -> list[tuple[int, str]]:
    """A key that sorts `layer2` before `layer10`."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d{1,18})|(\D+)", name)]


def select(names: Iterable[str], patterns: Sequence[str], subject: str) -> list[str]:
    """The names that fit any pattern, in their own order. `*` stops at a dot, and `**` does not."""
    known, chosen = list(names), set()
    for pattern in patterns:
        expression = re.escape(pattern).replace(r"\*\*", ".+").replace(r"\*", r"[^.]*")
        if not (fitting := [name for name in known if re.fullmatch(expression, name)]):
            near = difflib.get_close_matches(pattern, known, n=5, cutoff=0.5)
            raise InputError(
                f"{subject} has no layer {pattern!r}. "
                + (
                    f"The nearest are: {listing(near)}."
                    if near
                    else f"It has: {listing(known, 20)}."
                )
            )
        chosen.update(fitting)
    return [name for name in known if name in chosen]
