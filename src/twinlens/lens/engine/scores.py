"""One row of the similarity table: a score, its interval and floor, and a note."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from twinlens.errors import Undefined
from twinlens.lens.cell_notes import Note, worded
from twinlens.lens.components import Side
from twinlens.lens.declarations import Value
from twinlens.lens.engine import interval_rules
from twinlens.lens.notes import InputWarning
from twinlens.lens.requests import Request
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.gaffke import Concentration

COLUMNS = [
    *("model_a", "model_b", "step_a", "step_b", "split", "component_a", "component_b"),
    *("measure", "options", "value", "low", "high", "floor", "rows", "note"),
]
SCORE = ["model_a", "model_b", "component_a", "component_b", "measure", "options"]
"""The columns that tell one score from another, on one set of inputs."""
TEST_COLUMNS = ["p_value", "p_adjusted", "calibrated"]
AVERAGED_MAP = "averaged_map"
"""A column that a table has only if it needs it: whether a side is the mean of a feature map."""
_FEWEST_BLOCKS = 6
"""Of so many, all lie below their median less than once in fifty times."""

Record = dict[str, Any]
Variant = Literal["whole", "shuffled"] | int
"""Which rows a score is taken on: all, all with one side shuffled, or all but this block."""


def in_words(record: Record) -> Record:
    return record | {"note": worded(record["note"])}


def score_of(record: Record) -> tuple[Any, ...]:
    """What a row of the table has in common with those of its levels."""
    return tuple(record[name] for name in SCORE)


@dataclass
class Outcome:
    """What the lens gives back."""

    records: dict[Request, list[Record]] = field(default_factory=dict)
    """Rows of the similarity table, one for each order of each request."""
    warnings: list[InputWarning] = field(default_factory=list)
    disagreements: list[Record] = field(default_factory=list)
    parting: dict[tuple[str, Side, Side], Record] = field(default_factory=dict)
    """By measure, and by what was put into what."""
    breakdown: list[Record] = field(default_factory=list)
    """Rows like those of the similarity table, each for one level."""
    said: list[tuple[str | None, str]] = field(default_factory=list)
    """What was settled, for the reading line of one subject, or with None of all."""
    not_finite: dict[Side, np.ndarray] = field(default_factory=dict)
    """Where the candidate of a check gives NaN or infinity, and on which examples."""
    collected: Any = None
    """What was scored, if there is a reference and so more to ask of it."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        rows = [in_words(record) for records in self.records.values() for record in records]
        tested = TEST_COLUMNS if any("p_value" in row for row in rows) else []
        averaged = [AVERAGED_MAP] if any(AVERAGED_MAP in row for row in rows) else []
        return {
            "similarity": pd.DataFrame(rows).reindex(
                columns=[*COLUMNS[:-2], *tested, *averaged, *COLUMNS[-2:]]
            ),
            "breakdown": pd.DataFrame(map(in_words, self.breakdown)),
            "disagreements": pd.DataFrame(self.disagreements),
            "parting": pd.DataFrame(list(self.parting.values())),
        }

    def extend(self, other: "Outcome") -> None:
        self.records |= other.records
        self.warnings += other.warnings
        self.disagreements += other.disagreements
        self.parting |= other.parting
        self.breakdown += other.breakdown

    def add_note(self, request: Request, note: Note, order: int | None = None) -> None:
        records = self.records[request]
        for record in records if order is None else [records[order]]:
            record["note"].append(note)

    def leave_empty(self, request: Request, reason: object) -> None:
        self.records[request] = empty_records(request, reason)

    def add_level(self, by: str, level: str, records: Iterable[Record]) -> None:
        self.breakdown += [record | {"by": by, "level": level} for record in records]


def empty_records(request: Request, reason: object) -> list[Record]:
    scores = (replace(each, reasons={"whole": str(reason)}) for each in Score.of(request))
    return [score.record(0) for score in scores]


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
    groups: int
    width: int = 1
    """Of the wider layer."""
    values: dict[Variant, float] = field(default_factory=dict)
    reasons: dict[Variant, str] = field(default_factory=dict)
    """Why a variant has no value."""
    rows: int = 0
    caveat: str = ""
    is_share: bool = False
    rows_left_out: list[int] = field(default_factory=list)
    ends: tuple[float, float] | None = None
    """Of a quantile's interval, which the jackknife does not give."""
    skewed_ends: tuple[float, float] | None = None
    """Of a mean's interval, allowing for skew."""
    concentration: Concentration | None = None
    """Of that mean in a few groups."""

    @staticmethod
    def of(request: Request, groups: int = 0, width: int = 1) -> list["Score"]:
        return [Score(request, bool(order), groups, width) for order in range(len(request.orders))]

    @property
    def blocks(self) -> range:
        """Those to leave out in turn: none, unless it is to have an interval, or be judged."""
        try:
            interval_rules.require_groups(self.request, self.groups, self.width)
        except Undefined:
            if not self.request.judged or self.groups < _FEWEST_BLOCKS:
                return range(0)
        return range(jackknife.block_count(self.groups) if self.request.interval else 0)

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

    def record(self, all_rows: int) -> Record:
        (a, b), choice = self.request.orders[self.swapped], self.request.choice
        value, floor = (self.values.get(variant, math.nan) for variant in ("whole", "shuffled"))
        low = high = math.nan
        notes = [Note("own", text=self.caveat)] if self.caveat else []
        if self.failed:
            notes.append(Note("undefined", reason=self.reasons["whole"]))
        elif self.request.kind.samples_rows and self.rows < all_rows:
            notes.append(Note("sampled", rows=self.rows, of=all_rows))
        if self.request.interval and not self.failed:
            try:
                low, high = self._interval(value, floor)
            except Undefined as reason:
                notes.append(Note("no interval", reason=str(reason)))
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
            "note": notes,
        } | (self._for_a_verdict(value) if self.request.judged else {})

    def _for_a_verdict(self, value: float) -> Record:
        return {
            "extremes": self._extremes(value),
            "is_share": self.is_share,
            "concentration": self.concentration,
            "groups": self.groups,
        }

    def _interval(self, value: float, floor: float) -> tuple[float, float]:
        interval_rules.require_groups(self.request, self.groups, self.width)
        if failed := [why for variant, why in self.reasons.items() if isinstance(variant, int)]:
            raise Undefined(f"without some of the rows, {failed[0]}")
        left_out = [score for variant, score in self.values.items() if isinstance(variant, int)]
        return interval_rules.interval(
            self.request,
            value,
            floor,
            left_out,
            self.rows_left_out,
            self.groups,
            is_share=self.is_share,
            ends=self.ends,
            skewed_ends=self.skewed_ends,
        )

    def _extremes(self, value: float) -> tuple[float, float]:
        """What bounds a score that has no interval. A mean or a quantile has bounds of its own. For
        anything else, they are the least and greatest score that one block would have alone."""
        least, most = self.request.choice.measure.range
        own = self.ends or self.skewed_ends
        if own or len(self.rows_left_out) < _FEWEST_BLOCKS or self.rows < jackknife.BLOCKS:
            return own or (least, most)
        left_out = [score for variant, score in self.values.items() if isinstance(variant, int)]
        alone = [
            without + (value - without) * self.rows / rows
            for without, rows in zip(left_out, self.rows_left_out, strict=True)
            if rows
        ]
        if self.is_share:  # or else fewer inputs could pass where more do not
            alone += jackknife.near_the_ends(value, left_out, self.groups, self.rows) or ()
        return max(least, min(alone)), min(most, max(alone))
