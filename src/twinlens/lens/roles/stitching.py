"""Running one network on another's layer: through a fitted affine map, or as it is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.components import LOGITS, Side, by_subject
from twinlens.lens.engine.scores import Outcome, Score
from twinlens.lens.measure_kind import Components, pair_names
from twinlens.lens.requests import sides_of
from twinlens.lens.roles.basis import NO_SHARED_BASIS, BasisTest
from twinlens.lens.roles.parting import Switches, parting_records
from twinlens.lens.roles.role_kind import (
    RoleKind,
    RunningScore,
    Work,
    outcome_of,
    running_scores,
    shuffle_within,
)
from twinlens.lens.row_index import Rows
from twinlens.lens.stats.moments import Frame, Layer, Pair, rounding_in
from twinlens.lens.stats.views import augment, typical_row
from twinlens.lens.subjects import Subject, class_fault, layers_of, patched_predictions
from twinlens.support.randomness import stream

FEW_ROWS_PER_FEATURE = 5

Stitch = tuple[Side, Side]
"""From the first into the second."""
Carry = Callable[[Side, Side, np.ndarray, int], np.ndarray]
"""What the second is given for the first's rows, if it has so many features."""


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

    def __call__(self, a: Side, b: Side, x: np.ndarray, features: int) -> np.ndarray:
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

        switches = _stitch(work, scores, fit, {})
        return _outcome(work, scores, switches, partial(_caveat_of_fit, fit))


class SharedBasisKind(RoleKind):
    name = "shared basis"
    swaps_layers = True

    def pair_up(
        self, a: Subject, b: Subject, wanted: Components, *, itself: bool
    ) -> Iterable[tuple[str, str]]:
        """A copy that has lost or gained layers still shares a basis in those of the same name."""
        ours, theirs = layers_of(a), layers_of(b)
        by_name = wanted == "depth" and set(ours) & set(theirs)
        return pair_names(ours, theirs, "matching" if by_name else wanted, itself=itself)

    def score(self, work: Work) -> Outcome:
        scores = running_scores(work)
        tests = {stitch: BasisTest() for stitch in scores}
        switches = _stitch(work, scores, _as_it_is, tests)
        refused, patched = set(), set()
        for (a, b), score in scores.items():
            if score.failed:
                continue
            if tests[a, b].passed:
                patched.add((a.subject, b))
            else:
                score.fail(NO_SHARED_BASIS)
                refused.add((a.subject, b))
        # If nothing could be put into some layer, the next one would take its share of the blame.
        apart = {(donor, layer.subject) for donor, layer in refused - patched}
        kept = {(a, b): x for (a, b), x in switches.items() if (a.subject, b.subject) not in apart}
        return _outcome(work, scores, kept, _idle)


STITCHING, SHARED_BASIS = StitchKind(), SharedBasisKind()


def _as_it_is(a: Side, b: Side, x: np.ndarray, features: int) -> np.ndarray:
    if x.shape[1] != features:
        raise Undefined(f"{a} has {x.shape[1]:,} features and {b} has {features:,}; use stitching")
    return x


def _outcome(
    work: Work,
    scores: Mapping[Stitch, RunningScore],
    switches: Mapping[Stitch, Switches],
    caveat: Callable[[Score], str],
) -> Outcome:
    outcome = outcome_of(work, scores.values(), caveat)
    sound = [each for stitch, each in switches.items() if not scores[stitch].failed]
    outcome.parting = parting_records(sound, work.subjects, work.requests[0].choice.label)
    return outcome


def _stitch(
    work: Work,
    scores: Mapping[Stitch, RunningScore],
    carry: Carry,
    tests: Mapping[Stitch, BasisTest],
) -> dict[Stitch, Switches]:
    subjects = work.subjects
    switches = {
        (a, b): Switches(a, b)
        for a, b in scores
        if a.subject != b.subject and not class_fault(subjects[a.subject], subjects[b.subject])
    }
    sides = sides_of(work.requests)
    outputs, seen = [Side(name, LOGITS) for name in by_subject(sides)], 0
    rng = stream("shuffled stitches", work.settings.seed)
    for batch in work.batches(work.inputs):
        found = work.look(batch, [*sides, *outputs])
        index = {side.subject: work.index_of(found[side], batch) for side in outputs}
        draws = rng.random(max(len(rows.values) for rows in found.values()))
        for number, ((a, b), score) in enumerate(scores.items(), start=1):
            if score.failed:
                continue
            host, before = subjects[b.subject], found[Side(b.subject, LOGITS)]
            try:
                if not found[a].lines_up_with(found[b]):
                    raise Undefined(f"{a} and {b} do not have the same positions")
                if not np.isfinite(found[a].values).all():
                    raise Undefined(f"{a} holds NaN or infinity")
                mapped = carry(a, b, found[a].values, found[b].values.shape[1])
                after = patched_predictions(host, batch, b.component, mapped)
                score.add(before.values, after, index[b.subject], shuffled=False)
                donor = found[Side(a.subject, LOGITS)]
                if (a, b) in switches:
                    switches[a, b].add(donor, before, after)
                if (a, b) in tests:
                    tests[a, b].add_layers(found[a].values, found[b].values)
                    tests[a, b].add_predictions(donor, before, after)
                if score.request.floor:
                    others = shuffle_within(np.zeros(len(mapped), np.int64), draws)
                    after = patched_predictions(host, batch, b.component, mapped[others])
                    score.add(before.values, after, index[b.subject], shuffled=True)
            except Undefined as reason:
                score.fail(reason)
            done = seen + len(batch.ids) * number / len(scores)
            work.progress(0.2 + 0.8 * done / work.inputs.rows)
        seen += len(batch.ids)
    return switches


def _caveat_of_fit(fit: Fit, score: Score) -> str:
    source = fit.layer(score.request.orders[score.swapped][0])
    rows, features = source.n, len(source.varying)
    if rows < FEW_ROWS_PER_FEATURE * features:
        return f"may be too low: fitted on {rows:,} rows of {features:,} features"
    return _idle(score)


def _idle(score: Score) -> str:
    unused = score.values.get("shuffled") == 1
    return "says little: shuffling these rows changes no prediction" if unused else ""
