"""Reading layers on their device, many batches at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from twinlens.lens.engine.device.row_checks import DeviceChecks
from twinlens.lens.engine.kind import FLOAT_BYTES, Pass
from twinlens.lens.engine.reading import Chunk, Reader
from twinlens.lens.engine.row_checks import refuse_out_of_range
from twinlens.lens.stats import device_views
from twinlens.lens.stats.devices import Array, Device, DeviceArray, to_host
from twinlens.lens.stats.views import typical_stride
from twinlens.lens.subjects import LOGITS, Batch, Side, Subject

_CHECK_BYTES = 512
"""What the checks hold for each row, whatever its width."""


def shared_device(subjects: Mapping[str, Subject], sides: Iterable[Side]) -> Device | None:
    """The device that all these layers lie on, if there is one."""
    found = [subjects[name].device_of(layer) for name, layer in sides if layer != LOGITS]
    if not found or not isinstance(first := found[0], Device):
        return None
    # Only one library's devices can be compared with each other.
    alike = all(isinstance(each, Device) and each.xp is first.xp for each in found)
    return first if alike and all(each == first for each in found) else None


def outputs_apart(passes: Iterable[Pass]) -> list[Pass]:
    """Outputs are scored on the host, in its smaller batches, so they take passes of their own."""
    return [
        replace(work, requests=own)
        for work in passes
        for behavioural in (False, True)
        if (own := [each for each in work.requests if each.kind.behavioural == behavioural])
    ]


@dataclass(kw_only=True)
class DeviceReader(Reader):
    """Each chunk joins some of the host's batches and keeps their shuffles, so floors agree."""

    device: Device
    spare_bytes: int
    """How much of the device's memory a chunk may take."""
    by_block: bool
    """Whether any scorer needs the rows' blocks or their shuffle, which the host works out."""

    def chunks(
        self, sides: Sequence[Side], rows: int, *, only: range | None = None, skip: int = 0
    ) -> Iterator[Chunk]:
        if all(side.component == LOGITS for side in sides):
            yield from super().chunks(sides, rows, only=only, skip=skip)
            return
        assert not skip, "a pass on a device is never saved part-way"
        number = 0
        for batches in _gathered(self._batches(rows, only), self._most_rows(sides)):
            values: dict[Side, Array] = {}
            yield self._joined_chunk(batches, number, sides, values)
            values.clear()  # before the next is read, or two would be held at once
            number += len(batches)
        self._checked.update(sides)

    def contents(self) -> dict[Side, int]:
        """In place of a checksum, a number that layers of one name share only if they are equal."""
        found: dict[Side, int] = {}
        unequal: dict[tuple[str, bytes], list[Side]] = defaultdict(list)
        some = np.arange(0, self.inputs.rows, max(1, self.inputs.rows // 4))
        for number, side in enumerate(super().contents()):
            sample = to_host(self._rows(side, some)).astype(np.float64)
            alike = unequal[side.component, sample.tobytes()]
            if twin := next((other for other in alike if self._equal(side, other)), None):
                found[side] = found[twin]
            else:
                found[side] = number
                alike.append(side)
        return found

    def _equal(self, a: Side, b: Side) -> bool:
        xp, rows, step = self.device.xp, self.inputs.rows, max(256, self._most_rows([a, b]))
        with self.device.in_float64():
            for ids in np.split(np.arange(rows), range(step, rows, step)):
                x, y = (xp.astype(self._rows(side, ids), xp.float64) for side in (a, b))
                if not to_host(xp.all(x == y)):
                    return False
        return True

    def _most_rows(self, sides: Sequence[Side]) -> int:
        """A layer is held as it was read, in float64, and briefly a second time."""
        width = sum(self.subjects[name].widths[layer] for name, layer in sides)
        return self.spare_bytes // (3 * FLOAT_BYTES * width + _CHECK_BYTES)

    def _rows(self, side: Side, ids: np.ndarray) -> Array:
        return self.subjects[side.subject].read_on_device(ids, side.component)

    def _joined_chunk(
        self, batches: list[Batch], number: int, sides: Sequence[Side], values: dict[Side, Array]
    ) -> Chunk:
        """It fills `values`. `number` is that of the first batch."""
        batch, blocks, shuffle = self._arranged(batches, number)
        shifted, in_range = {}, True
        with self.device.in_float64():
            for side in sides:
                checks, x = self._checks(side, batches[0]), self._rows(side, batch.ids)
                values[side] = DeviceArray(x, self.device)
                shifted[side] = device_views.augment(x, checks.shift, self.device)
                if side not in self._checked:
                    in_range &= checks.note(shifted[side], batch.ids)
        if not in_range:
            self._refuse(batches, sides)
        shifts = {side: self.checks_of[side].shift for side in sides}
        order = np.arange(len(batch.ids))
        return Chunk(batch, values, order, blocks, shifted, shifts, shuffle, self.device)

    def _arranged(self, batches: list[Batch], number: int) -> tuple[Batch, np.ndarray, np.ndarray]:
        """As one batch that is already sorted by block, with those blocks and its shuffle."""
        ids = np.concatenate([batch.ids for batch in batches])
        groups = np.concatenate([batch.groups for batch in batches])
        if not self.by_block:
            return Batch(None, ids, groups), np.zeros_like(ids), np.arange(len(ids))
        blocks, partners = self._blocks_of(groups).astype(np.uint8), np.empty_like(ids)
        starts = list(accumulate((len(batch.ids) for batch in batches), initial=0))
        for offset, start in enumerate(starts[:-1]):
            own = start + np.argsort(blocks[start : starts[offset + 1]], kind="stable")
            partners[own] = own[self._shuffle(number + offset, len(own))]
        order, places = np.argsort(blocks, kind="stable"), np.empty_like(ids)
        places[order] = np.arange(len(ids))
        batch = Batch(None, ids[order], groups[order])
        return batch, blocks[order].astype(np.int64), places[partners[order]]

    def _checks(self, side: Side, first: Batch) -> DeviceChecks:
        if side not in self.checks_of:
            some = to_host(self._rows(side, first.ids[:: typical_stride(len(first.ids))]))
            self.checks_of[side] = DeviceChecks(side, some, self.device, closely=self.inspect_rows)
        checks = self.checks_of[side]
        assert isinstance(checks, DeviceChecks)
        return checks

    def _refuse(self, batches: list[Batch], sides: Sequence[Side]) -> None:
        """The host looks for the bad row in its own way, and so names the same one."""
        for batch in batches:
            for side, x in self._read(batch, sides)[1].items():
                refuse_out_of_range(side, x, batch.ids)


def _gathered(batches: Iterable[Batch], most_rows: int) -> Iterator[list[Batch]]:
    """Runs of batches, each of one at least."""
    some: list[Batch] = []
    rows = 0
    for batch in batches:
        if some and rows + len(batch.ids) > most_rows:
            yield some
            some, rows = [], 0
        some.append(batch)
        rows += len(batch.ids)
    if some:
        yield some
