"""Look: go over each layer's rows before any is scored, in memory that does not grow with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.engine.activations import FLOAT_BYTES, Activations, Summary, chunk_rows
from twinlens.lens.stats.devices import HOST, Array, Device, to_host
from twinlens.lens.stats.views import typical_row
from twinlens.lens.subjects import RowIndex, Side
from twinlens.support.randomness import scramble, stream

LARGEST, SMALLEST_SPREAD = 1e60, 1e-60
"""Moments hold fourth powers, which float64 cannot do beyond these. float32 stays well inside."""

NAMED = 5
SKETCH = 1024
EXPONENTS = 1100  # a float64's binary exponent lies within ± this
_TYPICAL_OF = 15


def look(
    layers: Activations, room: int, *, closely: bool
) -> tuple[Activations, Mapping[Side, "RowChecks"]]:
    """Refuses a row that is not numbers. It gives the layers with their summaries, and what else
    was noticed of each."""
    checks: dict[Side, RowChecks] = {}
    widths = layers.widths.values()
    in_hand = sum(widths) if layers.rerun else max(widths, default=1)
    for chunk in layers.rows.chunks(chunk_rows(room / 2, 2 * FLOAT_BYTES * in_hand)):
        for side, read in layers.readers.items():
            if side not in checks:
                some = layers.on_host(side, chunk.ids[:: max(1, len(chunk) // _TYPICAL_OF)])
                checks[side] = RowChecks(side, some, layers.device, closely=closely)
            if not checks[side].add(read(chunk.ids), chunk):
                refuse_out_of_range(side, layers.on_host(side, chunk.ids), chunk.ids)
    return replace(layers, summaries={side: own.summary for side, own in checks.items()}), checks


def refuse_row(side: Side, ids: np.ndarray, bad: np.ndarray, found: str) -> None:
    if bad.any():
        raise InputError(
            f"Row {ids[bad].min()} of {side} (counting from 0) holds {found}. "
            "Correct it, or remove that row from every subject."
        )


def refuse_out_of_range(side: Side, x: np.ndarray, ids: np.ndarray) -> None:
    refuse_row(side, ids, ~np.isfinite(x).all(axis=1), "NaN or infinity")
    too_large = np.abs(x, dtype=np.float64).max(axis=1) > LARGEST
    refuse_row(side, ids, too_large, f"a value beyond the limit of {LARGEST:.0e}")


@dataclass
class Repeat:
    """A row that occurs several times."""

    ids: list[int]
    count: int = 0
    mass: float = 0


class RowChecks:
    """What has been noticed of one layer. A row's *mass* is its squared distance from the typical
    row."""

    def __init__(self, side: Side, some: np.ndarray, device: Device, *, closely: bool) -> None:
        self.side, self._device, self._closely, self._dtype = side, device, closely, some.dtype
        self._typical = np.nan_to_num(typical_row(some), nan=0, posinf=0, neginf=0)
        self.rows, self.mass, self._sum = 0, 0.0, np.zeros(len(self._typical))
        self.first_rows, self.first_mass = 0, 0.0
        self.varies = False
        self.farthest: list[tuple[float, int]] = []
        self.repeats: dict[int, Repeat] = {}
        self.content = 0
        """A checksum of the rows and their ids."""
        self._by_size = np.zeros((2, 2 * EXPONENTS))  # count and mass, by power of two
        self._lowest_hashes = np.empty(0, np.uint64)
        self._probe = stream("row fingerprints").standard_normal(len(self._typical))
        with np.errstate(over="ignore", invalid="ignore"):
            spread = np.abs(some - self._typical).max()
        narrow = np.can_cast(some.dtype, np.float32) and 1e-8 < spread < 1e8
        self._precision = device.xp.float32 if narrow and device == HOST else device.xp.float64

    def add(self, x: Array, rows: RowIndex) -> bool:
        """It writes over x. False if some rows may be out of range, or not numbers."""
        xp = self._device.xp
        with np.errstate(over="ignore", invalid="ignore"):
            x = xp.astype(x, self._precision, copy=False)
            x -= xp.astype(self._device.put(self._typical), x.dtype)
            masses = to_host(xp.vecdot(x, x)).astype(np.float64)
            if x.dtype == xp.float32 and not masses.max() < 1e30:
                x = xp.astype(x, xp.float64)
                masses = to_host(xp.vecdot(x, x))
            self._sum += to_host(xp.ones_like(x[:, 0]) @ x)
            if not np.isfinite(masses).all():
                return False
        self.rows, self.mass = self.rows + len(rows), self.mass + float(masses.sum())
        self.varies = self.varies or bool(masses.any() or to_host(xp.any(x != 0)))
        if rows.positions is not None:
            self.first_rows += int(np.sum(rows.positions == 0))
            self.first_mass += float(masses[rows.positions == 0].sum())
        top = np.argpartition(masses, -min(NAMED, len(masses)))[-NAMED:]
        arrivals = zip(masses[top].tolist(), rows.ids[top].tolist(), strict=True)
        self.farthest = sorted([*self.farthest, *arrivals], reverse=True)[:NAMED]
        if self._closely:
            size = np.where(masses > 0, np.frexp(masses)[1] + EXPONENTS, 0)
            self._by_size += [np.bincount(size, each, 2 * EXPONENTS) for each in (None, masses)]
            along = to_host(xp.vecdot(x, xp.astype(self._device.put(self._probe), x.dtype)))
            self._note_repeats(_fingerprints(along, masses), masses, rows.ids)
        return bool(masses.max() < LARGEST**2 and np.abs(self._typical).max() <= LARGEST)

    @property
    def summary(self) -> Summary:
        offset = self._sum / self.rows
        variance = self.mass - self.rows * float(offset @ offset)
        mean, farthest = self._typical + offset, self.farthest[0][0]
        return Summary(self._dtype, self._typical, mean, variance, farthest, self.fault)

    @property
    def fault(self) -> str:
        """Why no measure is defined on this layer, if that is so."""
        if not self.varies:
            return f"{self.side} is constant"
        if self.mass < self.rows * SMALLEST_SPREAD**2:
            return f"{self.side} varies by less than the limit of {SMALLEST_SPREAD:.0e}; rescale it"
        return ""

    def heavy_rows(self, most: int) -> tuple[int, float]:
        """The fewest far rows, up to `most`, that hold half the mass; and the share they hold."""
        counts, masses = np.cumsum(self._by_size[:, ::-1], axis=1)
        enough = np.flatnonzero((counts <= most) & (masses > self.mass / 2))
        return (int(counts[enough[0]]), masses[enough[0]] / self.mass) if len(enough) else (0, 0.0)

    @property
    def distinct_rows(self) -> int:
        """Exact up to 1,024. Beyond, it is estimated to 3% from how low the lowest hashes are."""
        kept = self._lowest_hashes
        return len(kept) if len(kept) < SKETCH else round((SKETCH - 1) * 2**64 / int(kept[-1]))

    def _note_repeats(self, prints: np.ndarray, masses: np.ndarray, ids: np.ndarray) -> None:
        self.content ^= int(np.bitwise_xor.reduce(prints * (2 * ids.astype(np.uint64) + 1)))
        values, counts = np.unique(prints, return_counts=True)
        self._lowest_hashes = np.union1d(self._lowest_hashes, values[:SKETCH])[:SKETCH]
        for common in np.argsort(counts)[-3:]:
            if counts[common] > 1:
                copies = prints == values[common]
                repeat = self.repeats.setdefault(int(values[common]), Repeat([]))
                repeat.ids = sorted([*repeat.ids, *ids[copies][:NAMED].tolist()])[:NAMED]
                repeat.count += int(counts[common])
                repeat.mass += masses[copies].sum()
        self.repeats = dict(sorted(self.repeats.items(), key=lambda item: -item[1].count)[:16])


def _fingerprints(along: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """A random number for each row, equal for equal rows, from two numbers that describe it.

    A device may add up two equal rows in different orders, so the last bits are dropped.
    """
    first, second = ((x + np.float64(0)).view(np.uint64) >> np.uint64(16) for x in (along, masses))
    return scramble(first ^ (second << np.uint64(28)), "row fingerprints", 0)
