"""One cell of the similarity table: a score, its interval and floor, and a note."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from twinlens.comparison.chunk import Variant
from twinlens.comparison.jobs import Job
from twinlens.stats import jackknife

COLUMNS = [
    *("model_a", "model_b", "step_a", "step_b", "split", "component_a", "component_b"),
    *("measure", "options", "value", "low", "high", "floor", "rows", "note"),
]

TRUSTED_GROUPS_PER_FEATURE = 40
"""Where simulation shows that intervals cover as they should; see `docs/measures.md`."""


@dataclass
class Cell:
    job: Job
    swapped: bool
    scores: dict[Variant, float] = field(default_factory=dict)
    reasons: dict[Variant, str] = field(default_factory=dict)
    """Why a variant has no score."""
    rows: int = 0
    doubt: str = ""

    @staticmethod
    def of(job: Job) -> list["Cell"]:
        return [Cell(job, bool(order)) for order in range(len(job.orders))]

    @staticmethod
    def empty(job: Job, reason: str) -> list[dict[str, Any]]:
        """The records of a job that cannot be done."""
        cells = (replace(cell, reasons={"whole": reason}) for cell in Cell.of(job))
        return [cell.record(all_rows=0, groups=0, width=1) for cell in cells]

    def record(self, *, all_rows: int, groups: int, width: int) -> dict[str, Any]:
        (a, b), choice = self.job.orders[self.swapped], self.job.choice
        value, floor = (self.scores.get(variant, math.nan) for variant in ("whole", "shuffled"))
        low = high = math.nan
        notes = [self.reasons["whole"]] if "whole" in self.reasons else []
        if not notes and self.job.needs == "rows" and self.rows < all_rows:
            notes.append(f"on a sample of {self.rows:,} of the {all_rows:,} rows")
        if self.job.interval and "whole" in self.scores:
            low, high, doubt = self._interval(value, groups, width)
            notes.append(doubt)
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
            "note": "; ".join(filter(None, [self.doubt, *notes])),
        }

    def _interval(self, value: float, groups: int, width: int) -> tuple[float, float, str]:
        if groups < jackknife.FEWEST_GROUPS:
            return math.nan, math.nan, f"no interval: fewer than {jackknife.FEWEST_GROUPS} groups"
        if failed := [why for variant, why in self.reasons.items() if isinstance(variant, int)]:
            return math.nan, math.nan, f"no interval: without some of the rows, {failed[0]}"

        left_out = [score for variant, score in self.scores.items() if isinstance(variant, int)]
        # Who a row's neighbours are depends on how many rows there are, and that is not bias.
        # Nor is the corner of an absolute difference, such as that between two accuracies.
        cornered = self.job.needs == "outputs" and self.job.choice.measure.direction == "distance"
        correct_bias = self.job.needs != "rows" and not cornered
        found = jackknife.interval(value, left_out, correct_bias=correct_bias)
        least, most = self.job.choice.measure.range
        low, high = (
            min(max(found.centre + sign * found.half_width, least), most) for sign in (-1, 1)
        )
        return low, high, self._doubt(value, found, groups, width)

    def _doubt(self, value: float, found: jackknife.Interval, groups: int, width: int) -> str:
        if self.job.needs not in ("moments", "rows"):
            few = groups < TRUSTED_GROUPS_PER_FEATURE
            return f"interval may be too narrow: only {groups} groups" if few else ""
        if groups < TRUSTED_GROUPS_PER_FEATURE * width:
            return f"interval may be too narrow: {groups / width:.2g} groups per feature"
        similarity = self.job.choice.measure.direction == "similarity"
        nothing = self.scores.get("shuffled", 0) if similarity else 0
        mostly_bias = abs(found.centre - value) > max(found.half_width, 1e-9)
        if mostly_bias or found.centre - found.half_width <= max(nothing, 0):
            return "interval may be wrong: the score is near 0 or mostly bias"
        return ""
