"""Reading the same batches from every subject, checked and sorted for the scorers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from twinlens.comparison.chunk import Chunk
from twinlens.comparison.jobs import Side
from twinlens.comparison.watch import Watch, check_outputs
from twinlens.randomness import stream
from twinlens.stats import jackknife
from twinlens.subject import LOGITS, Batch, Inputs, Subject

Read = tuple[Batch, dict[Side, np.ndarray]]


@dataclass
class Reader:
    subjects: Mapping[str, Subject]
    inputs: Inputs
    blocks: int
    seed: int
    inspect_rows: bool
    watches: dict[Side, Watch] = field(default_factory=dict)

    def chunks(self, sides: Sequence[Side], rows: int, *, whole: bool) -> Iterator[Chunk]:
        """One pass over the inputs: a chunk for each batch, or with `whole`, one for them all."""
        reads: Iterator[Read] = (self._read(batch, sides) for batch in self.inputs.batches(rows))
        watches: dict[Side, Watch] = {}
        for number, (batch, values) in enumerate([_joined(list(reads))] if whole else reads):
            blocks = jackknife.assign(batch.groups, self.blocks, self.seed)
            order = np.argsort(blocks, kind="stable")
            ids, shifted = batch.ids[order], {}
            for side in sides:
                values[side] = x = values[side][order]
                if side.component == LOGITS:
                    check_outputs(side, x, ids)
                    continue
                if side not in watches:
                    watches[side] = Watch(side, x, closely=self.inspect_rows)
                shifted[side] = watches[side].shifted(x, ids)
            yield Chunk(
                values,
                shifted,
                shifts={side: watch.shift for side, watch in watches.items()},
                ids=ids,
                blocks=blocks[order],
                shuffle=stream("shuffled rows", self.seed, number).permutation(len(ids)),
                labels=None if batch.labels is None else batch.labels[order],
                scored=np.ones(len(ids), bool) if batch.scored is None else batch.scored[order],
            )
        self.watches |= watches

    def fault(self, *sides: Side) -> str:
        """Why no measure is defined on these sides, if that is so."""
        faults = (self.watches[side].fault for side in sides if side in self.watches)
        return next(filter(None, faults), "")

    def contents(self) -> dict[Side, int]:
        """A checksum of each layer that was inspected and is not constant."""
        watches = self.watches.values() if self.inspect_rows else ()
        return {watch.side: watch.content for watch in watches if not watch.fault}

    def _read(self, batch: Batch, sides: Sequence[Side]) -> Read:
        values: dict[Side, np.ndarray] = {}
        for name in dict.fromkeys(side.subject for side in sides):
            components = [side.component for side in sides if side.subject == name]
            read = self.subjects[name].read(batch, components)
            values |= {Side(name, component): read[component] for component in components}
        return batch, values


def _joined(reads: Sequence[Read]) -> Read:
    batches, values = [batch for batch, _ in reads], [values for _, values in reads]
    columns = {
        name: np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("ids", "groups", "labels", "scored")
        if getattr(batches[0], name) is not None
    }
    joined = {side: np.concatenate([read[side] for read in values]) for side in values[0]}
    return Batch(None, **columns), joined
