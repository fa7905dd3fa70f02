"""One batch as the scorers see it, and the running sums that they keep of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from typing import Literal

import numpy as np
from jaxtyping import Int

from twinlens.comparison.jobs import Side
from twinlens.comparison.snapshots import State
from twinlens.measures.views import Augmented
from twinlens.subjects import Batch

Variant = Literal["whole", "shuffled"] | int
"""Which rows a score is taken on: all, all with one side shuffled, or all but this block."""


@dataclass(frozen=True)
class Chunk:
    batch: Batch
    values: Mapping[Side, np.ndarray]
    order: Int[np.ndarray, " row"]
    """Sorts the batch's rows by their block of the jackknife. The fields below are so sorted."""
    blocks: Int[np.ndarray, " row"]
    shifted: dict[Side, Augmented]
    """The `columns` view of every side but the outputs."""
    shifts: Mapping[Side, np.ndarray]
    shuffle: Int[np.ndarray, " row"]


def runs(blocks: Int[np.ndarray, " row"], kept: range) -> Iterator[tuple[int, slice]]:
    """Split sorted rows into each kept block's and the rest, each with its place in a tally."""
    edges = np.searchsorted(blocks, range(kept.start, kept.stop + 1)).tolist() if kept else [0]
    places = [len(kept), *range(len(kept)), len(kept)]
    for place, (start, stop) in zip(places, pairwise([0, *edges, len(blocks)]), strict=True):
        if start < stop:
            yield place, slice(start, stop)


class Tally:
    """A sum over rows, with the share of each kept block set apart so that it can be taken out."""

    def __init__(self, kept: range) -> None:
        self.kept = kept
        self._parts: dict[int, np.ndarray] = {}

    def add(self, place: int, amount: np.ndarray) -> None:
        if place in self._parts:
            self._parts[place] += amount
        else:
            self._parts[place] = amount.astype(np.float64, copy=False)

    @cached_property
    def whole(self) -> np.ndarray:
        """The total. Read it only once every row has been added."""
        return reduce(np.add, (self._parts[place] for place in sorted(self._parts)))

    def state(self) -> State:
        return {str(place): amount for place, amount in self._parts.items()}

    def restore(self, state: State) -> None:
        self._parts = {int(place): amount.copy() for place, amount in state.items()}

    def restart(self, kept: range) -> None:
        """Keep the total, and make room for the shares of other blocks."""
        self.whole, self.kept, self._parts = self.whole, kept, {}

    def without(self, block: int) -> np.ndarray:
        return np.asarray(self.whole - self._parts.get(self.kept.index(block), 0))

    def on(self, variant: Variant) -> np.ndarray:
        return self.without(variant) if isinstance(variant, int) else self.whole
