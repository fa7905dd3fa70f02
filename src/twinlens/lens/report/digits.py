"""Writing scores with enough digits to tell them apart."""

from typing import Any

import numpy as np
import pandas as pd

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


def number(value: float, places: int | None = None) -> str:
    return f"{value:z.{places or decimals(value)}f}"


def percent(share: float) -> str:
    """A rare event is not rounded to none."""
    return f"{share:z.{decimals(0, share) - 2}%}" if abs(share) < 0.001 else f"{share:.1%}"
