"""Reading requirements such as `kl_divergence<=0.05`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from twinlens.errors import InputError
from twinlens.lens.check import retrieval
from twinlens.lens.declarations import Choice
from twinlens.lens.measures.choice import choose
from twinlens.support.numerals import in_full


@dataclass(frozen=True)
class Requirement:
    label: str
    """The measure with its options."""
    choice: Choice | None
    """None for the measure that needs a corpus."""
    sign: int
    """1 if the score may be at most the `limit`, and -1 if at least."""
    limit: float

    def __str__(self) -> str:
        return f"{self.label}{'<=' if self.sign > 0 else '>='}{in_full(self.limit)}"

    @property
    def points_the_wrong_way(self) -> bool:
        distance = self.choice is not None and self.choice.measure.direction == "distance"
        return distance != (self.sign > 0)

    def is_met_by(self, score: float) -> bool:
        return self.sign * score <= self.sign * self.limit

    def unscored(self, reason: str) -> InputError:
        return InputError(f"Cannot judge {self}: {reason}. Mend that, or require another measure.")


def read_all(given: Any) -> list[Requirement]:
    """One that points the wrong way would pass the worst models, unless it only closes a range."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    requirements = [_read(text) for text in (given if several else [given])]
    bounded = {each.label for each in requirements if not each.points_the_wrong_way}
    for each in requirements:
        if each.label not in bounded:
            right = replace(each, sign=-each.sign)
            better = "lower" if right.sign > 0 else "higher"
            raise InputError(
                f"'{each}' would pass the worst models, since a {better} {each.label} means a "
                f"closer match. Write '{right}'."
            )
    return requirements


def _read(text: Any) -> Requirement:
    found = re.fullmatch(r"(?s)([^<>]+)([<>])=(.+)", text) if isinstance(text, str) else None
    try:
        limit = float(found[3]) if found else math.nan
    except ValueError:
        limit = math.nan
    if not found or not math.isfinite(limit):
        raise InputError(
            f"Cannot read the requirement {text!r}. Write MEASURE<=NUMBER or MEASURE>=NUMBER, in "
            "quotation marks if in a shell: 'kl_divergence<=0.05'."
        )
    name, sign = found[1].strip(), 1 if found[2] == "<" else -1
    choice = None if name == retrieval.NAME else choose(name)
    least, most = choice.measure.range if choice else (0, 1)
    if not least <= limit <= most or limit == (most if sign > 0 else least):
        raise InputError(
            f"{name} runs from {least:g} to {most:g}, so {text!r} says nothing of a model. Give a "
            "number within that range."
        )
    return Requirement(choice.label if choice else name, choice, sign, limit)
