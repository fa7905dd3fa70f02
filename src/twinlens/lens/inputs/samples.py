"""Taking a few of a model's examples, for the measures that are too costly for all of them."""

from itertools import chain

import numpy as np
import pandas as pd

from twinlens.errors import Undefined
from twinlens.lens.inputs.examples import Listed, Part, Streamed
from twinlens.lens.stats.jackknife import BLOCKS
from twinlens.support.randomness import stream

Sample = tuple[Listed | Streamed, np.ndarray | None]
"""Some examples, and their groups counted from 0."""


def draw(
    examples: Listed | Streamed, groups: np.ndarray | None, count: int, seed: int, set_aside: bool
) -> list[Sample]:
    """Up to `count` examples and, if asked, up to twice as many others `set_aside` for fitting.

    A list is sampled at random. A loader gives its first batches, whole. What is set aside is
    at least half of what there is, and from a list it shares no group with the rest.
    """
    wanted = 3 * count if set_aside else count
    parts: list[Part] = []
    if isinstance(examples, Streamed):
        for part in examples.peek():
            parts.append(part)
            if part.numbers[-1] + 1 >= wanted and len(parts) >= (2 if set_aside else 1):
                break
        units = [part.numbers for part in parts]
    else:
        own = np.arange(examples.count) if groups is None else groups
        rank = stream("examples", seed).permutation(own.max() + 1)[own]
        order = np.argsort(rank, kind="stable")
        if groups is not None:  # a few large groups must not fill the sample, if there are more
            place = pd.Series(rank[order]).groupby(rank[order]).cumcount().to_numpy()
            enough = int(np.searchsorted(np.bincount(place).cumsum(), wanted)) + 1
            order = order[place < max(enough, count // BLOCKS)]
        order = order[:wanted]
        units = np.split(order, np.flatnonzero(np.diff(rank[order])) + 1)

    ends, cut = np.cumsum([len(unit) for unit in units]), len(units)
    if set_aside:
        if len(units) < 2:
            raise Undefined("there is no other batch or group to fit the map on; pass fit_inputs")
        cut = max(1, int(np.sum(ends <= min(count, ends[-1] / 2))))

    def sample(which: slice) -> Sample:
        numbers = np.sort(list(chain(*units[which])))
        own = None if groups is None else pd.factorize(groups[numbers])[0]
        if isinstance(examples, Listed):
            return examples.subset(numbers), own
        return Streamed([part.content for part in parts[which]]), own

    return [sample(slice(cut)), sample(slice(cut, None))] if set_aside else [sample(slice(cut))]
