"""Choosing layers by name or pattern, and putting names in their natural order."""

import difflib
import re
from collections.abc import Iterable, Sequence

from twinlens.errors import InputError, listing


def natural(name: str) -> list[tuple[int, str]]:
    """A key that sorts `layer2` before `layer10`."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d{1,18})|(\D+)", name)]


def from_the_end(name: str, known: Sequence[str]) -> str:
    """With each negative number resolved: `hidden.-1` is `hidden.12`, if that is the last."""
    parts = name.split(".")
    for place, part in enumerate(parts):
        if name not in known and re.fullmatch(r"-[1-9]\d*", part):
            splits = (each.split(".") for each in known)
            siblings = {
                own[place] for own in splits if own[:place] == parts[:place] and own[place:]
            }
            numbers = sorted(filter(str.isdecimal, siblings), key=int)
            parts[place] = numbers[int(part)] if -int(part) <= len(numbers) else part
    return ".".join(parts)


def select(names: Iterable[str], patterns: Sequence[str], subject: str) -> list[str]:
    """The names that fit any pattern, in their own order. `*` stops at a dot, and `**` does not."""
    known, chosen = list(names), set()
    for pattern in patterns:
        expression = (
            re.escape(from_the_end(pattern, known)).replace(r"\*\*", ".+").replace(r"\*", r"[^.]*")
        )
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
