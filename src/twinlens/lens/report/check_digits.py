"""Writing a check's scores, so that none seems to meet a limit that it misses, or the reverse."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import pandas as pd

from twinlens.lens.check import retrieval
from twinlens.lens.report.digits import decimal_notation, distinct_ends, percent_notation
from twinlens.support.numerals import faithfully

Cell = Mapping[Any, Any]
"""One row of a table."""
SHARES = (
    *("same_prediction", "right_to_wrong", "wrong_to_right", "accuracy"),
    *("mutual_knn", retrieval.NAME),
)
"""The measures that are written as percentages."""


def _score_notation(value: float, extra: int) -> str:
    """Three digits of its distance from 0, or two of its distance from 1."""
    return decimal_notation(value, extra) if 0.5 < value < 2 else f"{value:z.{3 + extra}g}"


@dataclass(frozen=True)
class ScoreWriter:
    landmarks: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By measure, the numbers that a score must not be rounded onto or across, besides 0 and 1."""

    @staticmethod
    def for_requirements(requirements: pd.DataFrame) -> "ScoreWriter":
        limits = requirements.groupby("measure")["limit"]
        return ScoreWriter({str(measure): own.unique().tolist() for measure, own in limits})

    def scores(self, measure: str, values: Sequence[float]) -> list[str]:
        """Scores that a sentence sets side by side, and which look equal only if they are."""
        notation = percent_notation if measure in SHARES else _score_notation
        return faithfully(values, notation, self._landmarks(measure, values))

    def score(self, measure: str, value: float) -> str:
        return self.scores(measure, [value])[0]

    def like_its_limit(self, measure: str, value: float) -> str:
        """Never as a percentage, since a limit is not written as one."""
        return faithfully([value], _score_notation, self._landmarks(measure, [value]))[0]

    def interval(self, cell: Cell) -> str:
        if math.isnan(cell["low"]):
            return ""
        return " to ".join(self.score(cell["measure"], cell[end]) for end in ("low", "high"))

    def with_interval(self, cell: Cell) -> str:
        value, interval = self.score(cell["measure"], cell["value"]), self.interval(cell)
        return f"{value} ({interval})" if interval else value

    def decimal_places(self, measure: str, values: Sequence[float]) -> int:
        """For a chart, which writes its own numbers."""
        places = [3]
        for value in filter(math.isfinite, values):
            (text,) = faithfully([value], decimal_notation, self._landmarks(measure, [value]))
            places.append(-int(Decimal(text).as_tuple().exponent))
        return max(places)

    def _landmarks(self, measure: str, values: Sequence[float]) -> list[float]:
        return [*distinct_ends(values), *self.landmarks.get(measure, ())]
