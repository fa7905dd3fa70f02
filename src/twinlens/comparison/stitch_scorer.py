"""Stitching: fit an affine map from one network's layer to another's, and run the second on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from twinlens.comparison.cells import Cell
from twinlens.comparison.engine import Progress
from twinlens.comparison.jobs import Job, Side, by_subject
from twinlens.comparison.parting import Switches
from twinlens.comparison.terms import POSITIONS, Terms, batches, blocks_of, partners
from twinlens.errors import Undefined
from twinlens.measures.moments import ONE, Frame, Layer, Pair
from twinlens.measures.views import augment, typical_row
from twinlens.randomness import stream
from twinlens.subjects import LOGITS, Batch, Inputs, Living, Rows, class_fault

FEW_ROWS_PER_FEATURE = 5

Stitch = tuple[Side, Side]
"""From the first into the second."""


def _look(subjects: Mapping[str, Living], batch: Batch, sides: Sequence[Side]) -> dict[Side, Rows]:
    return {
        Side(name, component): rows
        for name, components in by_subject(sides).items()
        for component, rows in subjects[name].look(batch, components).items()
    }


class Fit:
    """Least squares from moments, with no ridge. A direction that never varies gets no weight."""

    def __init__(self, stitches: Sequence[Stitch]) -> None:
        self.sides = list(dict.fromkeys(side for stitch in stitches for side in stitch))
        self._faults: dict[Stitch, str] = {}
        own = [(side, side) for side in self.sides]
        self._sums: dict[Stitch, np.ndarray] = {
            (min(pair), max(pair)): np.zeros(()) for pair in (*own, *stitches)
        }
        self._shifts: dict[Side, np.ndarray] = {}
        self._layers: dict[Side, Layer] = {}
        self._maps: dict[Stitch, np.ndarray] = {}

    def add(self, found: Mapping[Side, Rows]) -> None:
        self._shifts = self._shifts or {side: typical_row(found[side].values) for side in found}
        with np.errstate(invalid="ignore", over="ignore"):
            z = {side: augment(found[side].values, self._shifts[side]) for side in found}
            for a, b in self._sums:
                if found[a].lines_up_with(found[b]):
                    self._sums[a, b] = self._sums[a, b] + z[a].T @ z[b]
                else:
                    self._faults[a, b] = f"{a} and {b} do not have the same positions"

    def layer(self, side: Side) -> Layer:
        if side not in self._layers:
            if not np.isfinite(sums := self._sums[side, side]).all():
                raise Undefined(f"{side} holds NaN or infinity")
            noise = 1e-13 * np.diag(sums)[:ONE]
            self._layers[side] = Layer(str(side), sums, Frame(self._shifts[side]), noise)
        return self._layers[side]

    def __call__(self, a: Side, b: Side, x: np.ndarray) -> np.ndarray:
        if fault := self._faults.get((min(a, b), max(a, b))):
            raise Undefined(fault)
        source, target = self.layer(a), self.layer(b)
        if (a, b) not in self._maps:
            sums = self._sums[a, b] if a <= b else self._sums[b, a].T
            try:
                cross = Pair(source, target, sums).cross
            except Undefined as reason:
                raise Undefined(f"on the examples that the map is fitted on, {reason}") from None
            self._maps[a, b] = source.whitener @ (source.whitener.T @ cross)
        if not np.isfinite(x).all():
            raise Undefined(f"{a} holds NaN or infinity")
        return np.asarray((x - source.mean) @ self._maps[a, b] + target.mean)


@contextmanager
def _noting(terms: Terms) -> Iterator[None]:
    try:
        yield
    except Undefined as reason:
        terms.fail(reason)


def score(
    subjects: Mapping[str, Living],
    inputs: Inputs,
    fit_inputs: Inputs,
    jobs: Sequence[Job],
    seed: int,
    progress: Progress,
) -> tuple[dict[Job, list[Cell]], list[Switches]]:
    cells = {job: Cell.of(job) for job in jobs}
    terms = {job.orders[c.swapped]: Terms(c, inputs) for job in jobs for c in cells[job]}
    fit, seen = Fit(list(terms)), 0
    for batch in batches(subjects, fit_inputs, POSITIONS):
        fit.add(_look(subjects, batch, fit.sides))
        progress(0.2 * (seen := seen + len(batch.ids)) / fit_inputs.rows)

    switches = {
        (a, b): Switches(a, b)
        for a, b in terms
        if a.subject != b.subject and not class_fault(subjects[a.subject], subjects[b.subject])
    }
    outputs, seen = [Side(name, LOGITS) for name in by_subject(fit.sides)], 0
    rng = stream("shuffled stitches", seed)
    for batch in batches(subjects, inputs, POSITIONS):
        found = _look(subjects, batch, [*fit.sides, *outputs])
        blocks = {side.subject: blocks_of(found[side], batch, inputs, seed) for side in outputs}
        draws = rng.random(max(len(rows.values) for rows in found.values()))
        for number, ((a, b), own) in enumerate(terms.items(), start=1):
            if own.failed:
                continue
            host, before = subjects[b.subject], found[Side(b.subject, LOGITS)]
            with _noting(own):
                if not found[a].lines_up_with(found[b]):
                    raise Undefined(f"{a} and {b} do not have the same positions")
                mapped = fit(a, b, found[a].values)
                after = host.patched(batch, b.component, mapped)
                own.add(before.values, after, blocks[b.subject], shuffled=False)
                if (a, b) in switches:
                    switches[a, b].add(found[Side(a.subject, LOGITS)], before, after)
                if own.cell.job.floor:
                    others = partners(np.zeros(len(mapped), np.int64), draws)
                    after = host.patched(batch, b.component, mapped[others])
                    own.add(before.values, after, blocks[b.subject], shuffled=True)
            progress(0.2 + 0.8 * (seen + len(batch.ids) * number / len(terms)) / inputs.rows)
        seen += len(batch.ids)

    for (a, _), own in terms.items():
        if not own.finish().reasons.get("whole"):
            rows, features = fit.layer(a).n, len(fit.layer(a).live)
            if rows < FEW_ROWS_PER_FEATURE * features:
                own.cell.doubt = f"may be too low: fitted on {rows:,} rows of {features:,} features"
            elif own.cell.scores.get("shuffled") == 1:
                own.cell.doubt = "says little: shuffling these rows changes no prediction"
    return cells, [each for stitch, each in switches.items() if not terms[stitch].failed]
