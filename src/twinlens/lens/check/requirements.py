"""Reading a requirement such as `kl_divergence<=0.05`, and judging it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinlens.errors import InputError
from twinlens.lens.cell_notes import worded
from twinlens.lens.check import retrieval
from twinlens.lens.declarations import Choice, label
from twinlens.lens.engine.scores import Outcome, Record
from twinlens.lens.measures.choice import choose

COLUMNS = ["requirement", "outcome", "measure", "split", "component", "value", "bound", "limit"]
HOLDS, FAILS, UNSETTLED = "holds", "fails", "unsettled"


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
        return f"{self.label}{'<=' if self.sign > 0 else '>='}{self.limit:.12g}"

    def unscored(self, reason: str) -> InputError:
        return InputError(f"Cannot judge {self}: {reason}. Mend that, or require another measure.")


def read(text: Any) -> Requirement:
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


def judge(requirement: Requirement, outcomes: Mapping[str, Outcome]) -> Record:
    """By the worst layer on the worst set of inputs, at the worse end of its interval."""
    sign, judged = requirement.sign, []
    for split, outcome in outcomes.items():
        for request, (record, *_) in outcome.records.items():
            if (
                not request.judged
                or label(record["measure"], record["options"]) != requirement.label
            ):
                continue
            if math.isnan(value := record["value"]):
                raise requirement.unscored(worded(record["note"]))
            ends: Sequence[float] = record["extremes"]
            ends = ends if math.isnan(record["low"]) else (record["low"], record["high"])
            bound = sign * max(sign * end for end in (value, *ends))
            within = [sign * each <= sign * requirement.limit for each in (value, bound)]
            judged.append(
                {
                    "requirement": str(requirement),
                    "outcome": (FAILS, UNSETTLED, HOLDS)[sum(within)],
                    "measure": requirement.label,
                    "split": split,
                    "component": record["component_a"],
                    "value": value,
                    "bound": bound,
                    "limit": requirement.limit,
                }
            )
    return max(judged, key=lambda row: (row["outcome"] == FAILS, sign * row["bound"]))
