"""Checking each layer's rows as they pass, in memory that does not grow with their number."""

import json
from dataclasses import asdict, dataclass

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.engine.snapshots import State
from twinlens.lens.stats.moments import EXTRA, ONE
from twinlens.lens.stats.views import Augmented, augment, typical_row
from twinlens.lens.subjects import Side
from twinlens.support.randomness import scramble, stream

LARGEST, SMALLEST_SPREAD = 1e60, 1e-60
"""Moments hold fourth powers, which float64 cannot do beyond these. float32 stays well inside."""

_PLAIN = ("rows", "mass", "first_rows", "first_mass", "varies", "farthest", "content")
_ARRAYS = ("shift", "_by_size", "_lowest_hashes")
NAMED = 5
SKETCH = 1024
EXPONENTS = 1100  # a float64's binary exponent lies within ± this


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


def check_outputs(side: Side, scores: np.ndarray, ids: np.ndarray) -> None:
    """−∞ is allowed, since it is how a class is ruled out, unless every class is."""
    refuse_row(side, ids, ~np.isfinite(scores.max(axis=1)), "NaN or infinity")


@dataclass
class Repeat:
    """A row that occurs several times."""

    ids: list[int]
    count: int = 0
    mass: float = 0


class RowChecks:
    """One layer's shift, and what has been noticed about its rows."""

    def __init__(self, side: Side, first_rows: np.ndarray, *, closely: bool) -> None:
        self.side, self._closely = side, closely
        self.shift = np.nan_to_num(typical_row(first_rows), nan=0, posinf=0, neginf=0)
        self.rows, self.mass = 0, 0.0
        """`mass` is the sum of squared distances from the typical row."""
        self.first_rows, self.first_mass = 0, 0.0
        self.varies = False
        self.farthest: list[tuple[float, int]] = []
        self.repeats: dict[float, Repeat] = {}
        self.content = 0
        """A checksum of the rows and their ids, the same however they are batched."""
        self._by_size = np.zeros((2, 2 * EXPONENTS))  # count and mass, by power of two
        self._lowest_hashes = np.empty(0, np.uint64)
        self._probe = stream("row fingerprints").standard_normal(len(self.shift))

    def shifted(
        self, x: np.ndarray, ids: np.ndarray, first: np.ndarray | None, *, single: bool
    ) -> Augmented:
        """The `columns` view of these rows. `first` marks those that begin an example.

        If `single`, float32 rows stay so, unless their fourth powers would not fit.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            single = single and x.dtype == np.float32
            z = augment(x, self.shift, np.float32 if single else np.float64)
            if single and not 1e-12 < z[:, EXTRA].max() < 1e12:
                z = augment(x, self.shift)
        masses = z[:, EXTRA].astype(np.float64)
        if not masses.max() < LARGEST**2 or np.abs(self.shift).max() > LARGEST:
            refuse_out_of_range(self.side, x, ids)
        self.rows, self.mass = self.rows + len(z), self.mass + float(masses.sum())
        self.varies = self.varies or bool(z[:, :ONE].any())
        if first is not None:
            self.first_rows += int(first.sum())
            self.first_mass += float(masses[first].sum())
        if self._closely:
            self._note_sizes(masses, ids)
            prints = np.einsum("ij,j->i", x, self._probe, dtype=np.float64, casting="unsafe")
            self._note_repeats(prints, masses, ids)
        return z

    @property
    def fault(self) -> str:
        """Why no measure is defined on this layer, if that is so."""
        if not self.varies:
            return f"{self.side} is constant"
        if self.mass < self.rows * SMALLEST_SPREAD**2:
            return f"{self.side} varies by less than the limit of {SMALLEST_SPREAD:.0e}; rescale it"
        return ""

    def state(self) -> State:
        notes = {name: getattr(self, name) for name in _PLAIN}
        notes["repeats"] = [[value, asdict(repeat)] for value, repeat in self.repeats.items()]
        text = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        return {"notes": text} | {name: getattr(self, name) for name in _ARRAYS}

    def restore(self, state: State) -> None:
        notes = json.loads(state["notes"].tobytes())
        vars(self).update(notes | {name: state[name].copy() for name in _ARRAYS})
        self.farthest = [(mass, row) for mass, row in notes["farthest"]]
        self.repeats = {value: Repeat(**repeat) for value, repeat in notes["repeats"]}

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

    def _note_sizes(self, masses: np.ndarray, ids: np.ndarray) -> None:
        size = np.where(masses > 0, np.frexp(masses)[1] + EXPONENTS, 0)
        self._by_size += [np.bincount(size, weights, 2 * EXPONENTS) for weights in (None, masses)]
        top = np.argsort(masses)[-NAMED:]
        self._note_farthest(masses[top], ids[top])

    def _note_farthest(self, masses: np.ndarray, ids: np.ndarray) -> None:
        arrivals = zip(masses.tolist(), ids.tolist(), strict=True)
        self.farthest = sorted([*self.farthest, *arrivals], reverse=True)[:NAMED]

    def _note_repeats(self, prints: np.ndarray, masses: np.ndarray, ids: np.ndarray) -> None:
        placed = prints.view(np.uint64) ^ scramble(ids, "row fingerprints", 0)
        self.content ^= int(np.bitwise_xor.reduce(scramble(placed, "row fingerprints", 1)))
        values, counts = np.unique(prints, return_counts=True)
        self._note_hashes(scramble(values.view(np.uint64), "row fingerprints", 0))
        for common in np.argsort(counts)[-3:]:
            if counts[common] > 1:
                copies = prints == values[common]
                first = np.sort(ids[copies])[:NAMED]
                self._note_repeat(values[common], first, int(counts[common]), masses[copies].sum())
        self._keep_commonest()

    def _note_hashes(self, hashes: np.ndarray) -> None:
        self._lowest_hashes = np.union1d(self._lowest_hashes, hashes)[:SKETCH]

    def _note_repeat(self, value: float, first_ids: np.ndarray, count: int, mass: float) -> None:
        repeat = self.repeats.setdefault(value, Repeat([]))
        repeat.ids = sorted([*repeat.ids, *first_ids.tolist()])[:NAMED]
        repeat.count += count
        repeat.mass += mass

    def _keep_commonest(self) -> None:
        self.repeats = dict(sorted(self.repeats.items(), key=lambda item: -item[1].count)[:16])
