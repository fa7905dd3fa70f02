"""Scoring from the rows themselves. These measures cost n², so past a limit they take a sample."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from twinlens.comparison.chunk import Chunk, Variant
from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.snapshots import State, nest
from twinlens.errors import Undefined
from twinlens.measures.distances import BadRow
from twinlens.randomness import scramble, stream

FEWEST_ROWS = 3


class RowScorer:
    """Keeps the rows whose random keys are lowest, so the sample does not depend on batching."""

    def __init__(self, jobs: Sequence[Job], sample: int, seed: int, cache_bytes: int) -> None:
        self._sample, self._seed, self._cache_bytes = sample, seed, cache_bytes
        self._ids = self._blocks = np.empty(0, np.int64)
        self._values: dict[Side, np.ndarray] = {}
        self._sides = {side for job in jobs for side in (job.a, job.b)}
        self._prepared: OrderedDict[tuple[Any, ...], Any] = OrderedDict()

    def add(self, chunk: Chunk) -> None:
        ids = np.concatenate([self._ids, chunk.batch.ids[chunk.order]])
        chosen = np.argsort(scramble(ids, "sample", self._seed))[: self._sample]
        chosen = chosen[np.argsort(ids[chosen])]
        old = chosen < len(self._ids)
        for side in self._sides:
            values = np.empty((len(chosen), chunk.values[side].shape[1]))
            values[~old] = chunk.values[side][chunk.order[chosen[~old] - len(self._ids)]]
            if side in self._values:
                values[old] = self._values[side][chosen[old]]
            self._values[side] = values
        self._blocks = np.concatenate([self._blocks, chunk.blocks])[chosen]
        self._ids = ids[chosen]

    def state(self) -> State:
        values = {str(side): rows for side, rows in self._values.items()}
        return {"ids": self._ids, "blocks": self._blocks} | nest({"values": values})

    def restore(self, state: State) -> None:
        self._ids, self._blocks = state["ids"], state["blocks"]
        self._values = {side: state[f"values/{side}"] for side in self._sides}

    def rows(self, job: Job, variant: Variant) -> int:
        return len(self._which(variant))

    def score(self, job: Job, variant: Variant, swapped: bool) -> float:
        if (rows := self.rows(job, variant)) < FEWEST_ROWS:
            raise Undefined(f"it needs at least {FEWEST_ROWS} rows, and there are {rows}")
        unshuffled = "whole" if variant == "shuffled" else variant
        x, y = self._layer(job, job.a, unshuffled), self._layer(job, job.b, variant)
        measure = job.choice.measure
        try:
            options = job.choice.values_for(measure.function)
            return float(measure(*((y, x) if swapped else (x, y)), **options))
        except BadRow as bad:
            raise Undefined(
                f"row {self._ids[self._which(variant)[bad.row]]} {bad.problem}"
            ) from None

    def _which(self, variant: Variant) -> np.ndarray:
        if variant == "shuffled":
            return stream("shuffled sample", self._seed).permutation(len(self._ids))
        return np.flatnonzero(self._blocks != (-1 if variant == "whole" else variant))

    def _layer(self, job: Job, side: Side, variant: Variant) -> Any:
        """What the measure is given for one side. The latest are kept, as memory allows."""
        prepare = job.choice.measure.prepare
        options = job.choice.values_for(prepare) if prepare else {}
        key = (side, variant, prepare, repr(options))
        if key not in self._prepared:
            which = self._which(variant)
            rows = self._values[side][which]
            rows.flags.writeable = False
            try:
                self._prepared[key] = prepare(rows, **options) if prepare else rows
            except BadRow as bad:
                raise Undefined(
                    f"row {self._ids[which[bad.row]]} of {side} {bad.problem}"
                ) from None
            except Undefined as reason:
                raise Undefined(f"in {side}, {reason}") from None
            while (
                len(self._prepared) > 1
                and _size(tuple(self._prepared.values())) > self._cache_bytes
            ):
                self._prepared.popitem(last=False)
        self._prepared.move_to_end(key)
        return self._prepared[key]


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
