"""What is collected, and so what every measure is scored on."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinlens.lens.components import PairTable, Side
from twinlens.lens.engine.probability_sums import ProbabilitySums
from twinlens.lens.engine.store import Reader
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats.devices import HOST, Device, to_host
from twinlens.support.randomness import scramble, stream

CHUNK_ROWS = 8192
FEWEST_CHUNK_ROWS = 64
FLOAT_BYTES = 8
FINGERPRINTS = "fingerprints"


def chunk_rows(room: float, row_bytes: float) -> int:
    """How many rows to take at a time."""
    return int(np.clip(room // row_bytes, FEWEST_CHUNK_ROWS, CHUNK_ROWS))


def sampled(ids: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The places of the rows whose random keys are lowest, in the order of their ids."""
    chosen = np.empty(0, np.int64)
    step = max(count, 2**16)
    for start in range(0, len(ids), step):
        chosen = np.concatenate([chosen, np.arange(start, min(start + step, len(ids)))])
        chosen = chosen[np.argsort(scramble(ids[chosen], "sample", seed))[:count]]
    return np.asarray(chosen[np.argsort(ids[chosen])])


@dataclass(frozen=True)
class Summary:
    """What one look at a layer's rows shows that scoring them needs."""

    dtype: np.dtype[Any]
    typical: np.ndarray
    """A row from the middle of the others. Subtracting it keeps an offset out of the sums."""
    mean: np.ndarray
    variance: float
    """The sum of the rows' squared distances from their mean."""
    farthest: float
    """The greatest squared distance of a row from the typical one."""
    fault: str = ""
    """Why no measure is defined on this layer, if that is so."""


@dataclass(frozen=True)
class Activations:
    """The layers of several subjects, on the rows that they share."""

    rows: RowIndex
    readers: Mapping[Side, Reader]
    widths: Mapping[Side, int]
    device: Device = HOST
    """Where the readers' rows lie."""
    rerun: bool = False
    """Nothing is kept: to read a row is to run a model on its whole group."""
    tables: Mapping[Side, PairTable] = field(default_factory=dict)
    summaries: Mapping[Side, Summary] = field(default_factory=dict)
    """Filled in by `look`."""
    distinct: RowIndex | None = None
    """The rows without those of repeated examples, if there are any. Likewise."""

    def without_repeats(self) -> "Activations":
        """For a measure on pairs of rows, to which an example and its copy would show agreement."""
        return self if self.distinct is None else replace(self, rows=self.distinct, distinct=None)

    def without(self, sides: Collection[Side]) -> "Activations":
        readers = {side: reader for side, reader in self.readers.items() if side not in sides}
        return replace(self, readers=readers)

    def on_host(self, side: Side, ids: np.ndarray) -> np.ndarray:
        return to_host(self.readers[side](ids))

    def shuffled(self, size: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every id beside its random partner among all the rows, so many at a time.

        Where a partner would cost a run of its own, it is found among a random lot of the groups.
        """
        rng, ids = stream("shuffled rows", seed), self.rows.ids
        starts = range(0, len(ids), size)
        if self.rerun:
            ids = ids[np.argsort(scramble(self.rows.groups, "lots", seed), kind="stable")]
            lots = (ids[start : start + size] for start in starts)
            return ((lot, rng.permutation(lot)) for lot in lots)
        partners = rng.permutation(ids)
        return ((ids[start : start + size], partners[start : start + size]) for start in starts)


@dataclass(frozen=True)
class Predictions:
    """Outputs, reduced to a few numbers for each of the rows whose outputs count."""

    rows: RowIndex
    readers: Mapping[Hashable, Reader]
    """Under a side, its predicted class. Under a pair of sides, how firmly they disagree. Under a
    request and its order, the terms of a measure that needs more than the predictions. Under
    `FINGERPRINTS`, a column for each side that is equal where its outputs are, if asked for."""
    classes: np.ndarray
    """Those that are predicted or are labels, in order."""
    probabilities: Set[Side]
    """The outputs that look as if a softmax has already been applied."""
    sigmoids: Set[Side]
    """Those that look like a probability for each label, and so name no one class."""
    sample: Activations
    """The outputs themselves, on as many random rows as fit, for floors and permutation tests."""
    padding: int = 0
    """How many rows were left out as filler."""
    not_finite: Mapping[Side, np.ndarray] = field(default_factory=dict)
    """The examples on which the candidate of a check gives NaN or infinity."""
    probability_sums: ProbabilitySums | None = None
    """In a check of scores for classes or tokens, over all the rows that were collected."""

    def on(self, rows: RowIndex) -> "Predictions":
        """On some of its rows, perhaps in other groups."""
        in_sample = rows[np.isin(rows.ids, self.sample.rows.ids)]
        return replace(self, rows=rows, sample=replace(self.sample, rows=in_sample))
