"""Drawing inputs in proportion to their divergence, so that rare damage is among them."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from twinlens.support.randomness import stream

_EVENLY = 0.05
"""So much of the sample is spread evenly, so that every input can be drawn."""
_LEAST_HELD_OUT = 0.1
"""Of the divergence. If the other inputs carry less, they could confirm nothing."""


class Sample(NamedTuple):
    numbers: np.ndarray
    """Of the examples, in ascending order."""
    weights: np.ndarray
    """How many of all the inputs each stands for."""


def draw(divergences: pd.Series, count: int, seed: int) -> tuple[Sample, Sample]:
    """About `count` examples to estimate on, and half as many others to confirm on. If the damage
    is too rare to be in both, the second sample is the first."""
    ordered = divergences.fillna(0).clip(lower=0).sort_values(ascending=False, kind="stable")
    sizes = ordered.to_numpy() + (_EVENLY * ordered.mean() or 1)
    chances = _chances(sizes, math.ceil(1.5 * count))
    # Systematic sampling: equal steps along the running total, from a random start.
    steps = np.floor(np.append(0, chances.cumsum()) + stream("attribution", seed).random() * 0.999)
    drawn = np.flatnonzero(np.diff(steps) >= 1)
    held_out = np.arange(len(drawn)) % 3 == 1
    carried = ordered.to_numpy()[drawn] / chances[drawn]

    def sample(places: np.ndarray) -> Sample:
        places = places[np.argsort(ordered.index[places])]
        return Sample(np.array(ordered.index[places]), 1 / chances[places])

    if not held_out.any() or carried[held_out].sum() < _LEAST_HELD_OUT * carried.sum():
        return (only := sample(drawn[:count])), only
    return sample(drawn[~held_out]), sample(drawn[held_out])


def _chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """In proportion to the sizes, which descend, but at most 1, and adding up to `count`."""
    for certain in range(min(count, len(sizes))):
        rest = sizes[certain:] * (count - certain) / sizes[certain:].sum()
        if rest[0] <= 1:
            return np.append(np.ones(certain), rest)
    return np.ones(len(sizes))


def share_of(part: np.ndarray, whole: np.ndarray, sample: Sample) -> tuple[float, float, float]:
    """The ratio of two totals over all the inputs, and the ends of its 95% interval."""
    part, whole, count = part * sample.weights, whole * sample.weights, len(whole)
    share = float(part.sum() / whole.sum())
    if count < 4:
        return share, math.nan, math.nan
    error = np.std(part - share * whole, ddof=1) * math.sqrt(count) / whole.sum()
    reach = float(scipy.stats.t.ppf(0.975, count - 1) * error)
    return share, share - reach, share + reach
