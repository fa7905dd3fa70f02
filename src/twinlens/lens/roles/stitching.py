"""Stitching: fit an affine map from one network's layer to another's, and run the second on it."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.engine.scores import Outcome, Score
from twinlens.lens.roles.kind import (
    RoleKind,
    RunningScore,
    Work,
    outcome_of,
    running_scores,
    shuffle_within,
)
from twinlens.lens.roles.parting import Switches, parting_records
from twinlens.lens.stats.moments import Frame, Layer, Pair, rounding_in
from twinlens.lens.stats.views import augment, typical_row
from twinlens.lens.subjects import LOGITS, Rows, Side, by_subject, class_fault
from twinlens.support.randomness import stream

FEW_ROWS_PER_FEATURE = 5

Stitch = tuple[Side, Side]
"""From the first into the second."""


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
            noise = rounding_in(sums)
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


class StitchKind(RoleKind):
    name = "patching"
    swaps_layers = fits_a_map = True

    def score(self, work: Work) -> Outcome:
        assert work.fit_inputs is not None
        scores = running_scores(work)
        fit, seen = Fit(list(scores)), 0
        for batch in work.batches(work.fit_inputs):
            fit.add(work.look(batch, fit.sides))
            seen += len(batch.ids)
            work.progress(0.2 * seen / work.fit_inputs.rows)

        switches = _stitch(work, scores, fit)
        outcome = outcome_of(work, scores.values(), partial(_doubt, fit))
        sound = [each for stitch, each in switches.items() if not scores[stitch].failed]
        outcome.parting = parting_records(sound, work.subjects)
        return outcome


PATCHING = StitchKind()


def _stitch(work: Work, scores: Mapping[Stitch, RunningScore], fit: Fit) -> dict[Stitch, Switches]:
    subjects = work.subjects
    switches = {
        (a, b): Switches(a, b)
        for a, b in scores
        if a.subject != b.subject and not class_fault(subjects[a.subject], subjects[b.subject])
    }
    outputs, seen = [Side(name, LOGITS) for name in by_subject(fit.sides)], 0
    rng = stream("shuffled stitches", work.settings.seed)
    for batch in work.batches(work.inputs):
        found = work.look(batch, [*fit.sides, *outputs])
        blocks = {side.subject: work.blocks_of(found[side], batch) for side in outputs}
        draws = rng.random(max(len(rows.values) for rows in found.values()))
        for number, ((a, b), score) in enumerate(scores.items(), start=1):
            if score.failed:
                continue
            host, before = subjects[b.subject], found[Side(b.subject, LOGITS)]
            try:
                if not found[a].lines_up_with(found[b]):
                    raise Undefined(f"{a} and {b} do not have the same positions")
                mapped = fit(a, b, found[a].values)
                after = host.patched(batch, b.component, mapped)
                score.add(before.values, after, blocks[b.subject], shuffled=False)
                if (a, b) in switches:
                    switches[a, b].add(found[Side(a.subject, LOGITS)], before, after)
                if score.request.floor:
                    others = shuffle_within(np.zeros(len(mapped), np.int64), draws)
                    after = host.patched(batch, b.component, mapped[others])
                    score.add(before.values, after, blocks[b.subject], shuffled=True)
            except Undefined as reason:
                score.fail(reason)
            done = seen + len(batch.ids) * number / len(scores)
            work.progress(0.2 + 0.8 * done / work.inputs.rows)
        seen += len(batch.ids)
    return switches


def _doubt(fit: Fit, score: Score) -> str:
    source = fit.layer(score.request.orders[score.swapped][0])
    rows, features = source.n, len(source.varying)
    if rows < FEW_ROWS_PER_FEATURE * features:
        return f"may be too low: fitted on {rows:,} rows of {features:,} features"
    if score.values.get("shuffled") == 1:
        return "says little: shuffling these rows changes no prediction"
    return ""
