"""A check's verdict, as one word and as a sentence."""

import math
from collections.abc import Sequence
from typing import Final, Literal

import pandas as pd

from twinlens.errors import counted, joined
from twinlens.lens.check import NotFinite
from twinlens.lens.check.parity.rows import DIFFERS
from twinlens.lens.check.verdicts import FAILS, HOLDS
from twinlens.lens.report.check_digits import SHARES, Cell, ScoreWriter
from twinlens.lens.report.digits import percent
from twinlens.support.numerals import in_full

Status = Literal["passed", "failed", "unsettled"]
PASSED: Final = "passed"
FAILED: Final = "failed"
UNSETTLED: Final = "unsettled"


def status_of(
    requirements: pd.DataFrame, parity: pd.DataFrame, not_finite: Sequence[NotFinite]
) -> Status | None:
    """None if nothing failed and nothing was required."""
    outcomes = set(requirements["outcome"])
    if not_finite or FAILS in outcomes or DIFFERS in set(parity["outcome"]):
        return FAILED
    if not outcomes:
        return None
    return PASSED if outcomes == {HOLDS} else UNSETTLED


def on_set(split: object) -> str:
    """The words that name a set of inputs, if it has a name."""
    return f" on {split}" if split else ""


def not_finite_verdict(not_finite: Sequence[NotFinite]) -> str:
    places = []
    for each in not_finite:
        share = percent(each.broken / each.inputs)
        of_set = f" of {each.split}" if each.split else ""
        places.append(f"{each.broken:,} of {counted(each.inputs, 'input')} ({share}){of_set}")
    return f"Failed: the candidate gives NaN or infinity on {joined(places)}."


def requirements_verdict(requirements: Sequence[Cell], result: str, writer: ScoreWriter) -> str:
    """`result` is the component that the models give in the end, which goes without saying."""
    unmet = [row for row in requirements if row["outcome"] != HOLDS]
    if not unmet:
        held = joined(row["requirement"] for row in requirements)
        return f"Passed: {held} {'hold' if len(requirements) > 1 else 'holds'}."
    failed = [row for row in unmet if row["outcome"] == FAILS]
    if failed:
        opening = "Failed"
    elif any(_bound_meets_limit(row) for row in unmet):
        opening = "Not passed"
    elif any(row["limit"] in (0, 1) and row["measure"] in SHARES for row in unmet):
        opening = "Not passed, since no sample can show that this holds for every prediction"
    else:
        opening = "Not passed, though more inputs may settle it"
    reasons = (_why_unmet(row, result, writer) for row in failed or unmet)
    return f"{opening}: {'; '.join(reasons)}."


def _why_unmet(row: Cell, result: str, writer: ScoreWriter) -> str:
    measure, at_most = row["measure"], _is_upper_limit(row)
    layer = "" if row["component"] == result else f" at {row['component']}"
    value = writer.like_its_limit(measure, row["value"])
    text = f"{measure}{layer}{on_set(row['split'])} is {value}"
    if _bound_meets_limit(row):
        return f"{text}, but {row['note']}"
    if row["outcome"] != FAILS:
        if math.isfinite(row["bound"]):
            bound = writer.like_its_limit(measure, row["bound"])
            text += f" but could be as {'high' if at_most else 'low'} as {bound}"
        else:
            text += " but has no bound on so few inputs"
        if row["note"]:
            text += f" ({row['note']})"
    return f"{text}, and must be at {'most' if at_most else 'least'} {in_full(row['limit'])}"


def _is_upper_limit(row: Cell) -> bool:
    return "<=" in row["requirement"]


def _bound_meets_limit(row: Cell) -> bool:
    """Whether a requirement can be unsettled only for the reason in its note."""
    bound, limit = row["bound"], row["limit"]
    return bool(bound <= limit if _is_upper_limit(row) else bound >= limit)
