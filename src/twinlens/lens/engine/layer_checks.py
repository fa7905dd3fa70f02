"""What can be noticed of one layer as its rows go by, in memory that does not grow with them."""

import copy

import array_api_compat as compat
import numpy as np

from twinlens.errors import InputError
from twinlens.lens.components import Side
from twinlens.lens.engine.activations import Summary
from twinlens.lens.inputs.rows import dominates_the_rows
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats.devices import HOST, Array, Device, to_host
from twinlens.lens.stats.views import typical_row
from twinlens.support.randomness import scramble, stream

LARGEST, SMALLEST_SPREAD = 1e60, 1e-60
"""HSIC holds fourth powers, which float64 cannot do beyond these. float32 stays well inside."""

NAMED = 5
EXPONENTS = 1100  # a float64's binary exponent lies within ± this


class BadValue(InputError):
    """A row of activations or outputs cannot be scored."""


def refuse_row(side: Side, ids: np.ndarray, bad: np.ndarray, found: str) -> None:
    if bad.any():
        raise BadValue(
            f"Row {ids[bad].min()} of {side} (counting from 0) holds {found}. "
            "Correct it, or remove that row from every subject."
        )


def is_not_finite(x: Array, reference: Array | None = None) -> np.ndarray:
    """For each row of outputs. −∞ is how a class is ruled out, so it is allowed unless every class
    is; or unless the `reference` gives that class a chance."""
    xp = compat.array_namespace(x)
    broken = ~np.isfinite(to_host(xp.max(x, axis=1)))
    if reference is not None and reference.shape == x.shape:
        rows = np.flatnonzero(np.isneginf(to_host(xp.min(x, axis=1))))
        theirs = to_host(reference[rows]).astype(np.float64)
        with np.errstate(invalid="ignore"):
            possible = np.exp(theirs - theirs.max(axis=1, keepdims=True)) > 0
        broken[rows] |= (np.isneginf(to_host(x[rows])) & possible).any(axis=1)
    return np.asarray(broken)


def refuse_out_of_range(side: Side, x: np.ndarray, ids: np.ndarray) -> None:
    refuse_row(side, ids, ~np.isfinite(x).all(axis=1), "NaN or infinity")
    too_large = np.abs(x, dtype=np.float64).max(axis=1) > LARGEST / 2
    refuse_row(side, ids, too_large, f"a value beyond the limit of {LARGEST:.0e}")
    raise InputError(f"The rows of {side} are longer than the limit of {LARGEST:.0e}. Rescale it.")


class LayerChecks:
    """A row's *mass* is its squared distance from the typical row."""

    def __init__(self, side: Side, some: np.ndarray, device: Device) -> None:
        self.side, self._device, self._dtype = side, device, some.dtype
        self._typical = np.nan_to_num(typical_row(some), nan=0, posinf=0, neginf=0)
        self.rows, self.mass, self._sum = 0, 0.0, np.zeros(len(self._typical))
        self._first_rows, self._first_mass, self._varies = 0, 0.0, False
        self.farthest: list[tuple[float, int]] = []
        self.checksum = 0
        """Of the rows and their ids."""
        self._by_size = np.zeros((2, 2 * EXPONENTS))  # count and mass, by power of two
        self._probe = stream("row fingerprints").standard_normal(len(self._typical))
        with np.errstate(over="ignore", invalid="ignore"):
            spread = np.abs(some - self._typical).max()
            self.whole_numbers = bool((some.astype(np.float64) % 1 == 0).all())
        narrow = np.can_cast(some.dtype, np.float32) and 1e-8 < spread < 1e8
        self._precision = device.xp.float32 if narrow and device == HOST else device.xp.float64

    def copy(self) -> "LayerChecks":
        """One that can be given more rows, while this stays as it is."""
        other = copy.copy(self)
        other._sum, other._by_size = self._sum.copy(), self._by_size.copy()
        return other

    def one_value_throughout(self, x: Array) -> np.ndarray:
        ends_alike = to_host(x[:, 0] == x[:, -1]) & (x.shape[1] > 1)
        if not ends_alike.any():
            return np.asarray(ends_alike)
        return to_host(self._device.xp.all(x == x[:, :1], axis=1))

    def add(self, x: Array, rows: RowIndex, *, closely: bool) -> np.ndarray | None:
        """It writes over x, and gives the rows' fingerprints; or None if some are out of range."""
        xp = self._device.xp
        with np.errstate(over="ignore", invalid="ignore"):
            x = xp.astype(x, self._precision, copy=False)
            x -= xp.astype(self._device.put(self._typical), x.dtype)
            masses = to_host(xp.vecdot(x, x)).astype(np.float64)
            if x.dtype == xp.float32 and not masses.max() < 1e30:
                x = xp.astype(x, xp.float64)
                masses = to_host(xp.vecdot(x, x))
        if not (masses.max() < LARGEST**2 and np.abs(self._typical).max() <= LARGEST):
            return None
        self._sum += to_host(xp.ones_like(x[:, 0]) @ x)
        self.rows, self.mass = self.rows + len(rows), self.mass + float(masses.sum())
        self._varies = self._varies or bool(masses.any() or to_host(xp.any(x != 0)))
        if rows.positions is not None:
            self._first_rows += int(np.sum(rows.positions == 0))
            self._first_mass += float(masses[rows.positions == 0].sum())
        top = np.argpartition(masses, -min(NAMED, len(masses)))[-NAMED:]
        arrivals = zip(masses[top].tolist(), rows.ids[top].tolist(), strict=True)
        self.farthest = sorted([*self.farthest, *arrivals], reverse=True)[:NAMED]
        if not closely:
            return np.zeros(len(rows), np.uint64)
        size = np.where(masses > 0, np.frexp(masses)[1] + EXPONENTS, 0)
        self._by_size += [np.bincount(size, each, 2 * EXPONENTS) for each in (None, masses)]
        along = to_host(xp.vecdot(x, xp.astype(self._device.put(self._probe), x.dtype)))
        prints = fingerprints(along, masses)
        self.checksum ^= int(np.bitwise_xor.reduce(prints * (2 * rows.ids.astype(np.uint64) + 1)))
        return prints

    @property
    def summary(self) -> Summary:
        offset = self._sum / self.rows
        variance = self.mass - self.rows * float(offset @ offset)
        mean, farthest = self._typical + offset, self.farthest[0][0]
        return Summary(self._dtype, self._typical, mean, variance, farthest, self.fault)

    @property
    def fault(self) -> str:
        """Why no measure is defined on this layer, if that is so."""
        if not self._varies:
            return f"{self.side} is constant"
        if self.mass < self.rows * SMALLEST_SPREAD**2:
            return f"{self.side} varies by less than the limit of {SMALLEST_SPREAD:.0e}; rescale it"
        return ""

    @property
    def first_dominates(self) -> bool:
        others = self.rows - self._first_rows, self.mass - self._first_mass
        return dominates_the_rows((self._first_rows, self._first_mass), others)

    def heavy_rows(self, most: int) -> tuple[int, float]:
        """The fewest far rows, up to `most`, that hold half the mass; and the share they hold."""
        counts, masses = np.cumsum(self._by_size[:, ::-1], axis=1)
        enough = np.flatnonzero((counts <= most) & (masses > self.mass / 2))
        return (int(counts[enough[0]]), masses[enough[0]] / self.mass) if len(enough) else (0, 0.0)


def fingerprints(along: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """A random number for each row, equal for equal rows, from two numbers that describe it.

    A device may add up two equal rows in different orders, so the last bits are dropped.
    """
    first, second = ((x + np.float64(0)).view(np.uint64) >> np.uint64(16) for x in (along, masses))
    return scramble(first ^ (second << np.uint64(28)), "row fingerprints", 0)
