"""What a comparison says besides its scores: how each subject was read, and what to beware of."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from twinlens.errors import counted, listing

Cause = Literal["one head", "identical", "constant", "heavy rows", "few rows", "cut", "sample"]
"""The gravest first."""


class InputWarning(NamedTuple):
    cause: Cause
    about: str
    text: str
    fix: str = ""
    """Kept apart where a study may have to give another."""


@dataclass
class Notes:
    """What is noticed while one subject, or the inputs, are being read."""

    said: list[str] = field(default_factory=list)
    """Phrases such as `ids from column 'image'`."""
    left_out: dict[str, str] = field(default_factory=dict)
    """By its name, how each thing that was left out is described."""
    warnings: list[InputWarning] = field(default_factory=list)
    beside: dict[str, Any] = field(default_factory=dict)
    """What was left out but has a value for each row, and so may show the rows' order."""

    def say(self, phrase: str) -> None:
        if phrase not in self.said:
            self.said.append(phrase)

    def warn(self, cause: Cause, about: object, text: str) -> None:
        if (warning := InputWarning(cause, str(about), text)) not in self.warnings:
            self.warnings.append(warning)


def reading(rows: int, widths: Mapping[str, int], notes: Notes) -> str:
    """One line on how a subject was read."""
    least, most = min(widths.values()), max(widths.values())
    size = counted(most, "feature") if least == most else f"{least:,} to {most:,} features"
    each = f" in {len(widths):,} components" if len(widths) > 1 else ""
    phrases = [f"{counted(rows, 'row')} of {size}{each}", *dict.fromkeys(notes.said)]
    if notes.left_out:
        phrases.append(f"left out: {listing(notes.left_out.values(), most=12)}")
    return "; ".join(phrases)


def condense(warnings: Iterable[InputWarning]) -> list[str]:
    """One warning for each cause, the gravest first: one case in full, and the others by name."""
    by_cause: dict[Cause, dict[str, str]] = {cause: {} for cause in get_args(Cause)}
    for cause, about, text, fix in warnings:
        by_cause.setdefault(cause, {}).setdefault(about, f"{text} {fix}".strip())
    condensed = []
    for texts in filter(None, by_cause.values()):
        first, *others = texts
        condensed.append(texts[first] + (f" Likewise: {listing(others)}." if others else ""))
    return condensed


def condense_sets(by_set: Mapping[str, Collection[InputWarning]]) -> list[str]:
    """A warning names its set of inputs, unless every set has it."""
    everywhere = set.intersection(*map(set, by_set.values()))
    return condense(
        each
        if each in everywhere
        else each._replace(
            about=f"{each.about} on {split}".strip(), text=f"On {split}: {each.text}"
        )
        for split, warnings in by_set.items()
        for each in warnings
    )
