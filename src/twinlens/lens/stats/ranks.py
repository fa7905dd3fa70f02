"""Ranks that do not tell apart what differs only by rounding."""

import numpy as np


def levels(values: np.ndarray, rounding: float, *, only_if_few: bool = False) -> np.ndarray:
    """Each value's place among the distinct ones, from 0.

    Neighbours within `rounding` of each other, as a share of their size, count as one. Many values
    hold such neighbours by chance, so `only_if_few` asks that all fall into a few tight clusters.
    """
    order = np.argsort(values)
    ordered = values[order]
    gaps, allowed = np.diff(ordered), rounding * np.abs(ordered)
    rises = gaps > allowed[1:]
    if only_if_few:
        firsts, lasts = np.append(True, rises), np.append(rises, True)
        few = 2 * np.count_nonzero(firsts) <= len(values)
        if not (few and (ordered[lasts] - ordered[firsts] <= 4 * allowed[firsts]).all()):
            rises = gaps > 0
    places = np.empty(len(values), np.int64)
    places[order] = np.append(0, rises.cumsum())
    return places


def ranks(values: np.ndarray, rounding: float) -> np.ndarray:
    """Tied values share the mean of their ranks."""
    places = levels(values, rounding, only_if_few=True)
    counts = np.bincount(places)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places])
