"""What a breakdown shows that the pooled scores do not."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
import pandas as pd
import scipy

from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.report.digits import decimals, number, with_decimals
from twinlens.lens.report.matches import Cell, classified, side, with_interval
from twinlens.lens.stats.jackknife import BLOCKS, CONFIDENCE

KEYS = ["split", "measure", "model_a", "model_b", "component_a", "component_b"]
"""Of one score, in a table whose measures are labelled."""
_MOST_MEASURES = 3
_LARGE_GAP = 0.05
"""For a measure with two ends. A gap is also large if it doubles the distance from the best."""
_NEGLIGIBLE = 1e-6


def beside_the_whole(
    table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations
) -> pd.DataFrame:
    """The levels of the scores on the curve through the layers, behaviour first. Each has its
    pooled score as `whole`, `whole_low` and `whole_high`. Both tables must be labelled."""
    cells = classified(table, measures)
    renamed = {"value": "whole", "low": "whole_low", "high": "whole_high"}
    pooled = cells[cells["on_curve"]].rename(columns=renamed)[[*KEYS, *renamed.values()]]
    found = levels.merge(pooled.drop_duplicates(KEYS), on=KEYS)
    return found.sort_values("component_a", key=lambda names: names != LOGITS, kind="stable")


def summarised(table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations) -> pd.DataFrame:
    """`beside_the_whole`, for the measures that a summary speaks of."""
    found = beside_the_whole(labelled(table), labelled(levels), measures)
    unsaid = [name for name, declared in measures.items() if not declared.get("in_summary", True)]
    return found[~found["measure"].isin(unsaid)]


def listed_levels(
    table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations
) -> pd.DataFrame:
    """As a table to read."""
    if levels.empty:
        return pd.DataFrame()
    cells = with_decimals(summarised(table, levels, measures), [*KEYS, "by"])
    rows = cells.to_dict("records")
    columns = {
        "Measure": [row["measure"] for row in rows],
        "Inputs": [row["split"] for row in rows],
        "Layer": [side(row, "a") for row in rows],
        "Against": [side(row, "b") for row in rows],
        "Level": [f"{row['by']} {row['level']}".strip() for row in rows],
        "Rows": [f"{row['rows']:,}" for row in rows],
        "Score (95% interval)": [with_interval(row) for row in rows],
    }
    return pd.DataFrame(columns).drop(columns=[] if cells["split"].ne("").any() else ["Inputs"])


def stories(table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations) -> list[str]:
    """A paragraph for each set of inputs and each property."""
    if levels.empty:
        return []
    paragraphs = []
    for (split, by), own in summarised(table, levels, measures).groupby(
        ["split", "by"], sort=False
    ):
        scored = own.dropna(subset=["value", "whole"])
        testable = scored.dropna(subset=["low", "high"])
        testable = testable[testable.groupby(KEYS)["value"].transform("size") > 1]
        by_measure: dict[str, str] = {}  # once for a measure, whatever its options
        for measure, cells in testable.groupby("measure", sort=False):
            differences = _LevelDifferences(cells, measures, testable.groupby(KEYS).ngroups)
            if text := " ".join(differences.sentences()):
                by_measure.setdefault(str(measure).partition(":")[0], text)
        if by_measure:
            first = list(by_measure.values())[:_MOST_MEASURES]
            finding = "the scores of the levels differ from the overall score. " + " ".join(first)
        elif len(testable):
            finding = (
                "no level differs from another by an amount that is both large and significant."
            )
        elif scored.empty:
            finding = f"no level has a score: {own['note'].iloc[0]}."
        elif own["level"].nunique() == 1:
            finding = f"every row is at one level, {scored['level'].iloc[0]}."
        elif scored["level"].nunique() == 1:
            finding = f"only one level has a score, {scored['level'].iloc[0]}."
        else:
            finding = "too few levels have intervals to test whether they differ."
        opening = f"On {split!s}, by {by!s}" if split else f"By {by!s}"
        paragraphs.append(f"{opening}, {finding}")
    return paragraphs


class _LevelDifferences:
    """One measure's levels. A difference counts if it is large, and if it is more than chance
    when every difference that could have been picked is allowed for, as Bonferroni does."""

    def __init__(self, cells: pd.DataFrame, measures: Declarations, scores: int) -> None:
        self._name = name = str(cells["measure"].iloc[0])
        self._range, self._distance = measures[name]["range"], is_distance(measures, name)
        self._scores = [own.to_dict("records") for _, own in cells.groupby(KEYS, sort=False)]
        most = max(map(len, self._scores))
        tail = (1 - CONFIDENCE) / 2
        strict = scipy.special.stdtrit(2 * BLOCKS - 2, 1 - tail / (scores * most * (most + 1) / 2))
        self._widening = strict / scipy.special.stdtrit(BLOCKS - 1, 1 - tail)

    def _above(self, high: Cell, low: Cell) -> bool:
        """An interval may be corrected for bias, and lie beside its score. It then decides."""
        upper, lower = (np.clip(x["value"], x["low"], x["high"]) for x in (high, low))
        noise = np.hypot(upper - high["low"], low["high"] - lower)
        return bool(upper - lower > max(self._widening * noise, _NEGLIGIBLE))

    def _is_large(self, high: Cell, low: Cell) -> bool:
        least, most = self._range
        if least is not None and most is not None and high["value"] - low["value"] >= _LARGE_GAP:
            return True
        best = least if self._distance else most
        if best is None:  # a ratio or a difference, which is judged by its own size
            return bool(high["value"] - low["value"] >= _LARGE_GAP * abs(low["value"]))
        near, far = sorted(abs(cell["value"] - best) for cell in (high, low))
        return bool(far >= 2 * near)

    def sentences(self) -> Iterator[str]:
        ends = [(max(own, key=_value), min(own, key=_value)) for own in self._scores]
        apart = [pair for pair in ends if self._above(*pair) and self._is_large(*pair)]
        if apart:
            high, low = max(apart, key=lambda pair: pair[0]["value"] - pair[1]["value"])
            least, most, whole = _written(low["value"], high["value"], low["whole"])
            yield (
                f"{self._of(low)} runs from {least} at {_level(low)} to {most} at {_level(high)}, "
                f"and is {whole} overall."
            )
        yield from self._outside_its_parts(ends)
        yield from self._reversal()

    def _outside_its_parts(self, ends: Sequence[tuple[Cell, Cell]]) -> Iterator[str]:
        found = [
            (high, low, "above" if above else "below")
            for high, low in ends
            if (above := self._above(_whole(high), high)) or self._above(low, _whole(low))
        ]
        if found:
            high, low, where = max(found, key=lambda each: _beyond(*each[:2]))
            least, most, whole = _written(low["value"], high["value"], low["whole"])
            yield (
                f"{self._of(low)} is {whole} overall, which is {where} every level that has an "
                f"interval ({least} to {most}). That is because the overall score also reflects "
                "how the levels differ from each other."
            )

    def _reversal(self) -> Iterator[str]:
        """Between the most and the least alike pairs of subjects, on the same layers."""
        by_layers: dict[tuple[str, str], list[Sequence[Cell]]] = {}
        for own in self._scores:
            by_layers.setdefault((own[0]["component_a"], own[0]["component_b"]), []).append(own)
        for pairs in by_layers.values():
            ordered = sorted(pairs, key=lambda own: own[0]["whole"])
            lower, higher = ordered[0], {cell["level"]: cell for cell in ordered[-1]}
            for cell in lower if self._above(_whole(ordered[-1][0]), _whole(lower[0])) else ():
                if (other := higher.get(cell["level"])) and self._above(cell, other):
                    values = _written(other["whole"], cell["whole"], other["value"], cell["value"])
                    yield (
                        f"{self._of(other)} is above that of {cell['model_a']} and "
                        f"{cell['model_b']} overall ({values[0]} against {values[1]}), but "
                        f"below it at {_level(cell)} ({values[2]} against {values[3]})."
                    )
                    return

    def _of(self, cell: Cell) -> str:
        if cell["component_a"] == LOGITS:
            return f"The {self._name} of {cell['model_a']} and {cell['model_b']}"
        return f"The {self._name} of {side(cell, 'a')} and {side(cell, 'b')}"


_value = itemgetter("value")


def _whole(cell: Cell) -> Cell:
    return {"value": cell["whole"], "low": cell["whole_low"], "high": cell["whole_high"]}


def _beyond(high: Cell, low: Cell) -> float:
    return float(max(high["whole"] - high["value"], low["value"] - low["whole"]))


def _level(cell: Cell) -> str:
    return f"{cell['by']} {cell['level']}" if cell["by"] != "by" else f"level {cell['level']}"


def _written(*values: float) -> list[str]:
    return [number(value, int(decimals(0, max(values) - min(values)))) for value in values]
