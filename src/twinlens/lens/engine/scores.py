"""One row of the similarity table: a score, its interval and floor, and a note."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from twinlens.errors import Undefined
from twinlens.lens.cell_notes import Note, worded
from twinlens.lens.declarations import Value
from twinlens.lens.notes import InputWarning
from twinlens.lens.requests import Request
from twinlens.lens.stats import jackknife
from twinlens.lens.subjects import Side

COLUMNS = [
    *("model_a", "model_b", "step_a", "step_b", "split", "component_a", "component_b"),
    *("measure", "options", "value", "low", "high", "floor", "rows", "note"),
]
TEST_COLUMNS = ["p_value", "p_adjusted", "calibrated"]

TRUSTED_GROUPS_PER_FEATURE = 40
"""Where simulation shows that intervals cover as they should; see `docs/statistics.md`."""


Record = dict[str, Any]
Variant = Literal["whole", "shuffled"] | int
"""Which rows a score is taken on: all, all with one side shuffled, or all but this block."""


def in_words(record: Record) -> Record:
    return record | {"note": worded(record["note"])}


@dataclass
class Outcome:
    """What the lens gives back."""

    records: dict[Request, list[Record]] = field(default_factory=dict)
    """Rows of the similarity table, one for each order of each request."""
    warnings: list[InputWarning] = field(default_factory=list)
    disagreements: list[Record] = field(default_factory=list)
    parting: dict[tuple[str, Side, Side], Record] = field(default_factory=dict)
    """By measure, and by what was put into what."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        rows = [in_words(record) for records in self.records.values() for record in records]
        tested = TEST_COLUMNS if any("p_value" in row for row in rows) else []
        return {
            "similarity": pd.DataFrame(rows).reindex(
                columns=[*COLUMNS[:-2], *tested, *COLUMNS[-2:]]
            ),
            "disagreements": pd.DataFrame(self.disagreements),
            "parting": pd.DataFrame(list(self.parting.values())),
        }

    def extend(self, other: "Outcome") -> None:
        self.records |= other.records
        self.warnings += other.warnings
        self.disagreements += other.disagreements
        self.parting |= other.parting

    def add_note(self, request: Request, note: Note, order: int | None = None) -> None:
        records = self.records[request]
        for record in records if order is None else [records[order]]:
            record["note"].append(note)

    def leave_empty(self, request: Request, reason: object) -> None:
        scores = (replace(each, reasons={"whole": str(reason)}) for each in Score.of(request))
        self.records[request] = [score.record(all_rows=0, groups=0, width=1) for score in scores]


def tables_of(outcomes: Mapping[str, Outcome]) -> dict[str, pd.DataFrame]:
    """With each set of inputs named in `split`."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for split, outcome in outcomes.items():
        for name, table in outcome.tables.items():
            if len(table):
                parts.setdefault(name, []).append(table.assign(split=split))
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


@dataclass
class Score:
    request: Request
    swapped: bool
    values: dict[Variant, float] = field(default_factory=dict)
    reasons: dict[Variant, str] = field(default_factory=dict)
    """Why a variant has no value."""
    rows: int = 0
    caveat: str = ""
    is_share: bool = False
    rows_left_out: list[int] = field(default_factory=list)

    @staticmethod
    def of(request: Request) -> list["Score"]:
        return [Score(request, bool(order)) for order in range(len(request.orders))]

    @property
    def failed(self) -> bool:
        return "whole" in self.reasons

    def fail(self, reason: object, rows: int = 0) -> None:
        self.reasons["whole"], self.rows = str(reason), rows or self.rows

    def fill(self, variant: Variant, rows: int, compute: Callable[[], float]) -> None:
        """The whole comes first. A value that grows with the rows is scaled to the whole's."""
        if self.failed:
            return
        measure, self.rows = self.request.choice.measure, self.rows or rows
        try:
            value = compute()
            self.values[variant] = measure.settle(value) * (self.rows / rows) ** measure.grows
        except (Undefined, np.linalg.LinAlgError) as reason:
            self.reasons[variant] = str(reason)
            return
        if variant == "whole" and isinstance(value, Value):
            self.caveat, self.is_share = value.note, value.is_share
        if isinstance(variant, int):
            self.rows_left_out.append(self.rows - rows)

    def record(self, *, all_rows: int, groups: int, width: int) -> Record:
        (a, b), choice = self.request.orders[self.swapped], self.request.choice
        value, floor = (self.values.get(variant, math.nan) for variant in ("whole", "shuffled"))
        low = high = math.nan
        notes = [Note("undefined", reason=self.reasons["whole"])] if self.failed else []
        if not notes and self.request.kind.samples_rows and self.rows < all_rows:
            notes.append(Note("sampled", rows=self.rows, of=all_rows))
        if self.request.interval and "whole" in self.values:
            low, high, caveat = self._interval(value, groups, width)
            notes += filter(None, [caveat])
        return {
            "model_a": a.subject,
            "model_b": b.subject,
            "component_a": a.component,
            "component_b": b.component,
            "measure": choice.measure.name,
            "options": choice.options,
            "value": value,
            "low": low,
            "high": high,
            "floor": floor,
            "rows": self.rows,
            "note": [Note("own", text=self.caveat), *notes] if self.caveat else notes,
        }

    def _interval(self, value: float, groups: int, width: int) -> tuple[float, float, Note | None]:
        if groups < jackknife.FEWEST_GROUPS:
            return (
                math.nan,
                math.nan,
                Note("no interval", reason=f"fewer than {jackknife.FEWEST_GROUPS} groups"),
            )
        if failed := [why for variant, why in self.reasons.items() if isinstance(variant, int)]:
            return (
                math.nan,
                math.nan,
                Note("no interval", reason=f"without some of the rows, {failed[0]}"),
            )

        left_out = [score for variant, score in self.values.items() if isinstance(variant, int)]
        distance = self.request.choice.measure.direction == "distance"
        correct_bias = self.request.kind.corrects_bias(distance=distance)
        found = jackknife.interval(value, left_out, correct_bias=correct_bias)
        least, most = self.request.choice.measure.range
        low, high = (
            min(max(found.centre + sign * found.half_width, least), most) for sign in (-1, 1)
        )
        if self.is_share and (exact := jackknife.near_the_ends(value, left_out, groups, self.rows)):
            low, high = min(low, exact[0]), max(high, exact[1])
        elif not self.request.kind.on_activations and np.ptp(left_out) <= 1e-12:
            return (
                math.nan,
                math.nan,
                Note("no interval", reason="every group gives the same score"),
            )
        own = self.request.choice.measure.shortcuts.interval_caveat
        return (
            low,
            high,
            Note("own", text=own) if own else self._caveat(value, found, groups, width),
        )

    def _caveat(
        self, value: float, found: jackknife.Interval, groups: int, width: int
    ) -> Note | None:
        if jackknife.is_lopsided(self.rows_left_out):
            return Note("narrow interval", reason="a few large groups hold most of the rows")
        unbiased = self.request.choice.measure.shortcuts.unbiased
        if (
            unbiased or not self.request.kind.on_activations
        ) and groups < TRUSTED_GROUPS_PER_FEATURE:
            return Note("narrow interval", reason=f"only {groups} groups")
        if unbiased:
            return None
        if not self.request.kind.on_activations:
            room = min(abs(end - value) for end in self.request.choice.measure.range)
            if not self.is_share and room < 2 * found.half_width:
                return Note("wrong interval", reason="the score is near the end of its range")
            return None
        if groups < TRUSTED_GROUPS_PER_FEATURE * width:
            return Note("narrow interval", reason=f"{groups / width:.2g} groups per feature")
        similarity = self.request.choice.measure.direction == "similarity"
        if self.request.kind.samples_rows and similarity and value > 0.99:
            return Note("wrong interval", reason="the score is near the end of its range")
        floor = self.values.get("shuffled", value)
        # Shuffling breaks up the groups, so unrelated layers lie some way beyond their floor.
        near_floor = 1e-9 * abs(value) < abs(value - floor) < 4 * found.half_width
        mostly_bias = abs(found.centre - value) > max(found.half_width, 1e-9)
        least = max(self.values.get("shuffled", 0), 0) if similarity else 0
        if mostly_bias or near_floor or found.centre - found.half_width <= least:
            return Note("wrong interval", reason="the score is near 0 or its floor, or mostly bias")
        return None
