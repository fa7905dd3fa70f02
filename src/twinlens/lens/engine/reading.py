"""Reading the same batches from every subject, checked and sorted for the scorers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice

import numpy as np
from jaxtyping import Int

from twinlens.lens.engine.row_checks import RowChecks, check_outputs
from twinlens.lens.engine.snapshots import State, nest, part
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.devices import Device
from twinlens.lens.stats.views import Augmented, augment, narrowed
from twinlens.lens.subjects import (
    LOGITS,
    Batch,
    Inputs,
    Side,
    Subject,
    by_subject,
    look_like_probabilities,
)
from twinlens.support.randomness import stream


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
    device: Device | None = None
    """Where `shifted` lies, if not on the host. Each of `values` is then a `DeviceArray`."""


Read = tuple[Batch, dict[Side, np.ndarray]]


@dataclass
class Reader:
    subjects: Mapping[str, Subject]
    inputs: Inputs
    blocks: int
    seed: int
    inspect_rows: bool
    whole: bool
    """Give all the rows as one chunk."""
    checks_of: dict[Side, RowChecks] = field(default_factory=dict)
    probabilities: set[Side] = field(default_factory=set)
    """The outputs that look as if a softmax has already been applied."""
    float32: set[Side] = field(default_factory=set)
    """The layers whose products may be taken in float32."""
    narrow: dict[Side, bool] = field(default_factory=dict)
    """The wide layers that are given in fewer coordinates, and whether those bear float32."""
    _narrowed: dict[Side, np.ndarray] = field(default_factory=dict)
    _checked: set[Side] = field(default_factory=set)

    def chunks(
        self, sides: Sequence[Side], rows: int, *, only: range | None = None, skip: int = 0
    ) -> Iterator[Chunk]:
        """One pass over the inputs, less its first `skip` batches.

        A later pass may ask for `only` some blocks, and may be given the others too.
        """
        batches = self._batches(rows, only)
        if self.whole:
            reads: Iterable[Read] = [self._all_at_once(batches, sides)]
        else:
            reads = (self._read(batch, sides) for batch in islice(batches, skip, None))
        for number, read in enumerate(reads, skip):
            yield self._chunk(*read, number)
            read[1].clear()  # before the next batch is read, or two would be held at once
        self._checked.update(sides)

    def _batches(self, rows: int, only: range | None) -> Iterator[Batch]:
        def wanted(groups: np.ndarray) -> np.ndarray:
            return np.isin(self._blocks_of(groups), only or ())

        return self.inputs.batches(rows, wanted if only and not self.whole else None)

    def _blocks_of(self, groups: np.ndarray) -> np.ndarray:
        return jackknife.assign(groups, self.blocks, self.seed)

    def _shuffle(self, number: int, rows: int) -> np.ndarray:
        """Of the batch with this number."""
        return stream("shuffled rows", self.seed, number).permutation(rows)

    def _all_at_once(self, batches: Iterable[Batch], sides: Sequence[Side]) -> Read:
        """A wide layer that is at hand is narrowed where it lies, and never copied."""
        for side in sides:
            if side in self.narrow and side not in self._narrowed:
                x = self.subjects[side.subject].at_hand(side.component)
                if x is not None and (few := narrowed(x, single=self.narrow[side])) is not None:
                    self._narrowed[side] = few
        unread = [side for side in sides if side not in self._narrowed]
        batch, values = _joined([self._read(batch, unread) for batch in batches])
        for side in sides:
            if side in self._narrowed:
                values[side] = self._narrowed[side][batch.ids]
            elif side in self.narrow:
                order = np.argsort(batch.ids)  # so that every pass finds the same coordinates
                few = narrowed(values[side][order], single=self.narrow[side])
                values[side] = values[side] if few is None else few[np.argsort(order)]
        return batch, {side: values[side] for side in sides}

    def state(self) -> State:
        """The checks of the layers that are on their first pass."""
        return nest(
            {side: w.state() for side, w in self.checks_of.items() if side not in self._checked}
        )

    def restore(self, state: State) -> None:
        for name, subject in self.subjects.items():
            for side in (Side(name, component) for component in subject.widths):
                if own := part(state, side):
                    self.checks_of[side] = RowChecks(
                        side, own["shift"][None], closely=self.inspect_rows
                    )
                    self.checks_of[side].restore(own)

    def _chunk(self, batch: Batch, values: dict[Side, np.ndarray], number: int) -> Chunk:
        blocks = self._blocks_of(batch.groups)
        order = np.argsort(blocks, kind="stable")
        first = None if batch.positions is None else batch.positions[order] == 0
        shifted = {}
        for side, x in values.items():
            if side.component == LOGITS:
                check_outputs(side, x, batch.ids)
                scores = self.subjects[side.subject].outputs == "scores"
                if scores and not number and look_like_probabilities(x[:99]):
                    self.probabilities.add(side)
            elif side not in self._checked:
                if side not in self.checks_of:
                    self.checks_of[side] = RowChecks(side, x, closely=self.inspect_rows)
                shifted[side] = self.checks_of[side].shifted(
                    x[order], batch.ids[order], first, single=side in self.float32
                )
            else:
                shifted[side] = augment(x[order], self.checks_of[side].shift)
        shifts = {side: self.checks_of[side].shift for side in shifted}
        shuffle = self._shuffle(number, len(order))
        return Chunk(batch, values, order, blocks[order], shifted, shifts, shuffle)

    def fault(self, *sides: Side) -> str:
        """Why no measure is defined on these sides, if that is so."""
        faults = (self.checks_of[side].fault for side in sides if side in self.checks_of)
        return next(filter(None, faults), "")

    def contents(self) -> dict[Side, int]:
        """A checksum of each layer that was inspected and is not constant."""
        inspected = self.checks_of.values() if self.inspect_rows else ()
        return {checks.side: checks.content for checks in inspected if not checks.fault}

    def _read(self, batch: Batch, sides: Sequence[Side]) -> Read:
        values: dict[Side, np.ndarray] = {}
        for name, components in by_subject(sides).items():
            read = self.subjects[name].read(batch, components)
            values |= {Side(name, component): read[component] for component in components}
        return batch, values


def _joined(reads: Sequence[Read]) -> Read:
    batches, values = [batch for batch, _ in reads], [values for _, values in reads]
    columns = {
        name: np.concatenate([getattr(batch, name) for batch in batches])
        for name in (column.name for column in fields(Batch)[1:])
        if getattr(batches[0], name) is not None
    }
    joined = {side: np.concatenate([read[side] for read in values]) for side in values[0]}
    return Batch(None, **columns), joined
