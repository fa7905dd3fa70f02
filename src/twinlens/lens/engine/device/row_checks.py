"""The checks on rows, made on their device. What comes back does not grow with their number."""

import math

import numpy as np

from twinlens.lens.engine.row_checks import EXPONENTS, LARGEST, NAMED, SKETCH, RowChecks
from twinlens.lens.stats.devices import Array, Device, to_host
from twinlens.lens.stats.moments import EXTRA, ONE
from twinlens.lens.subjects import Side

_SIZES = 40
"""How many powers of two are told apart, down from the largest mass. Rows below those cannot be
among the few that hold half of it."""

_PRINT_BITS = 36
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # 2⁶⁴ over the golden ratio, as an int64


class DeviceChecks(RowChecks):
    """It notes all that `RowChecks` does but the checksum, for rows that are whole examples."""

    def __init__(
        self, side: Side, first_rows: np.ndarray, device: Device, *, closely: bool
    ) -> None:
        super().__init__(side, first_rows, closely=closely)
        self._device = device

    def note(self, z: Array, ids: np.ndarray) -> bool:
        """Of rows in the `columns` view. False if some may be out of range, or not numbers."""
        xp, masses = self._device.xp, z[:, EXTRA]
        largest, mass = to_host(xp.stack([xp.max(masses), xp.sum(masses)])).tolist()
        if not math.isfinite(mass):
            return False
        self.rows, self.mass = self.rows + len(ids), self.mass + mass
        self.varies = self.varies or largest > 0 or bool(to_host(xp.any(z[:, :ONE] != 0)))
        if self._closely:
            self._note_sizes_there(masses, largest, ids)
            self._note_repeats_there(self._hashes(z), masses, ids)
        return bool(largest < LARGEST**2 and np.abs(self.shift).max() <= LARGEST)

    def _note_sizes_there(self, masses: Array, largest: float, ids: np.ndarray) -> None:
        xp = self._device.xp
        # A length that was rooted and squared may fall just short of a power of two.
        slack = 1 - 1e-14
        exponents = math.frexp(largest / slack)[1] - np.arange(_SIZES)
        edges = self._device.put(np.ldexp(slack, exponents - 1))
        above = xp.astype(masses[None, :] >= edges[:, None], xp.float64)
        top = xp.argsort(masses)[-min(NAMED, len(ids)) :]
        found = [xp.sum(above, axis=1), above @ masses, xp.take(masses, top)]
        counts, shares, top_masses, places = np.split(
            to_host(xp.concat([*found, xp.astype(top, xp.float64)])),
            np.cumsum([each.shape[0] for each in found]),
        )
        sizes = np.maximum(exponents + EXPONENTS, 0)
        self._by_size[:, sizes] += np.diff([counts, shares], prepend=0)
        self._note_farthest(top_masses, ids[places.astype(np.int64)])

    def _hashes(self, z: Array) -> Array:
        """An int64 for each row, spread evenly, and equal for equal rows.

        A device may add up two equal rows in different orders, so the last bits are dropped.
        """
        xp, prints = self._device.xp, z @ self._device.put(np.append(self._probe, [0, 0]))
        exponents = xp.floor(xp.log2(xp.abs(prints) + 1e-290))
        digits = xp.round(prints / 2.0**exponents * 2.0**_PRINT_BITS)
        return xp.astype(digits * 4096 + exponents, xp.int64) * _ODD_MULTIPLIER

    def _note_repeats_there(self, hashes: Array, masses: Array, ids: np.ndarray) -> None:
        xp = self._device.xp
        values, counts = xp.unique_counts(hashes)
        distinct = values.shape[0]
        lowest = to_host(xp.sort(values)[: min(SKETCH, distinct)])
        self._note_hashes(lowest.view(np.uint64) ^ np.uint64(2**63))  # unsigned, in the same order
        if distinct == len(ids):
            return
        common, own_ids = xp.argsort(counts)[-min(3, distinct) :], self._device.put(ids)
        found = xp.stack([xp.take(values, common), xp.astype(xp.take(counts, common), xp.int64)])
        for value, count in to_host(found).T.tolist():
            if count > 1:
                copies = hashes == value
                first = to_host(xp.sort(own_ids[copies])[: min(NAMED, count)])
                self._note_repeat(value, first, count, float(to_host(xp.sum(masses[copies]))))
        self._keep_commonest()
