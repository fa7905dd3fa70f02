"""Writing scores with enough digits to tell them apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from twinlens.support.numerals import faithfully

ROUNDING = 1e-11
"""Scores that lie closer than this are the same."""


def decimals(values: Any, scale: Any = 1.0) -> Any:
    """At least three for each value, and enough for two digits of its distance from 1 and of
    `scale`, which is the size of the differences that matter."""
    sizes = np.abs(np.broadcast_arrays(1 - values, scale))
    least = np.where(sizes > ROUNDING, sizes, 1).min(axis=0)
    return np.maximum(3, 1 - np.floor(np.log10(least))).astype(int)


def with_decimals(scores: pd.DataFrame, among: list[str]) -> pd.DataFrame:
    """With the `decimals` that tell each score from those that share its columns `among`."""
    values = scores.groupby(among, sort=False)["value"]
    spread = values.transform("max") - values.transform("min")
    scale = spread.where(spread > ROUNDING, scores["value"])
    return scores.assign(decimals=decimals(scores["value"].to_numpy(float), scale.to_numpy(float)))


def distinct_ends(values: Sequence[float]) -> list[float]:
    """0 and 1, which no other score may be shown as; but not one that a value equals to within
    the rounding of float64."""
    return [end for end in (0, 1) if not any(0 < abs(x - end) <= ROUNDING for x in values)]


def number(value: float, places: int | None = None) -> str:
    """With so many decimal places, or else with enough to tell it from 0 and from 1."""
    if places:
        return f"{value:z.{places}f}"
    return faithfully([value], decimal_notation, distinct_ends([value]))[0]


def percent(share: float) -> str:
    """It is 0% only if the share is none, and 100% only if it is all."""
    return faithfully([share], percent_notation, distinct_ends([share]))[0]


def decimal_notation(value: float, extra: int) -> str:
    return f"{value:z.{decimals(value) + extra}f}"


def percent_notation(share: float, extra: int) -> str:
    """A rare event has two significant digits."""
    places = decimals(0, share) - 2 if abs(share) < 0.001 else 1
    return f"{share:z.{places + extra}%}"
