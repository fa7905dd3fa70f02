"""Outputs can be too large to keep, so they are reduced as they come, a slice of rows at a time."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.padding import filler_outputs
from twinlens.lens.components import Side, look_like_probabilities, look_like_sigmoids, predicted
from twinlens.lens.engine.activations import (
    CHUNK_ROWS,
    FINGERPRINTS,
    FLOAT_BYTES,
    Activations,
    Predictions,
)
from twinlens.lens.engine.budget import Progress, Settings
from twinlens.lens.engine.layer_checks import fingerprints, is_not_finite, refuse_row
from twinlens.lens.engine.means import VALUES_AT_ONCE, terms_of
from twinlens.lens.engine.probability_sums import ProbabilitySums
from twinlens.lens.engine.store import Reader, RowSample, Store
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats.devices import Array, to_host
from twinlens.lens.stats.softmax import SoftmaxPair, softmax_pair
from twinlens.lens.subjects import Subject
from twinlens.support.randomness import stream

_VALUES_IN_HAND = 2**24
"""Of one subject's scores. A language model has tens of thousands for each row."""
_SAMPLED_VALUES, _FEWEST_SAMPLED = 2**22, 200
_FINGERPRINTED, _WIDE = 32, 1024


def as_read_by(request: Request, x: np.ndarray, *, probabilities: bool) -> np.ndarray:
    """A measure on scores takes a softmax, so probabilities are first given their logarithm."""
    return _logarithm(x) if probabilities and request.choice.measure.reads == "scores" else x


def _logarithm(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(x, dtype=np.float64))


def _in_one_place(scores: Mapping[Side, Array]) -> Mapping[Side, Array]:
    """Outputs stay on the device that made them, and any others are brought there."""
    made = next((x for x in scores.values() if not isinstance(x, np.ndarray)), None)
    if made is None:
        return scores
    xp, device = compat.array_namespace(made), compat.device(made)
    return {
        side: xp.asarray(
            np.require(x, None, "W") if isinstance(x, np.ndarray) else x, device=device
        )
        for side, x in scores.items()
    }


def _highest(x: Array) -> np.ndarray:
    """On the host NumPy finds it four times as fast, and sees the same memory."""
    on_host = str(compat.device(x)) == "cpu"
    return to_host((to_host(x) if on_host else x).argmax(1))


def _at(x: Array, columns: np.ndarray) -> np.ndarray:
    """One value from each row."""
    return to_host(x[np.arange(len(columns)), columns]).astype(np.float64)


def _fingerprints(x: np.ndarray) -> np.ndarray:
    """0 for a row of whole numbers, which another example can well share by chance."""
    some = np.nan_to_num(x[:, :_FINGERPRINTED].astype(np.float64), neginf=0)
    probe = stream("row fingerprints").standard_normal(some.shape[1])
    prints = fingerprints(np.vecdot(some, probe), x.max(axis=1).astype(np.float64))
    return np.where((some % 1 == 0).all(axis=1), np.uint64(0), prints)


def needs_scores(request: Request) -> bool:
    return request.choice.measure.reads != "classes"


def _sampled(requests: Sequence[Request], settings: Settings) -> list[Side]:
    """The outputs that are also scored in another order, for which some rows are kept whole."""
    return sides_of(
        each
        for each in requests
        if each.kind.behavioural and needs_scores(each) and (each.floor or settings.permutations)
    )


def _sample_size(width: int) -> int:
    return max(_FEWEST_SAMPLED, min(_SAMPLED_VALUES // width, 100_000))


def sample_bytes(
    requests: Sequence[Request], widths: Mapping[Side, int], rows: int, settings: Settings
) -> int:
    """The most that those rows take."""
    own = [widths[side] for side in _sampled(requests, settings)]
    return FLOAT_BYTES * sum(own) * min(rows, _sample_size(max(own, default=1)))


class OutputReducer:
    """Fills a store with what `Predictions` holds."""

    def __init__(
        self,
        requests: Sequence[Request],
        subjects: Mapping[str, Subject],
        settings: Settings,
        store: Store,
        room: int,
        *,
        fingerprinted: bool = False,
        first_predictions_apart: bool = False,
    ) -> None:
        """Outputs are `fingerprinted` if nothing else would show which examples are repeats."""
        self._requests, self._store = requests, store
        self._reference = settings.reference
        self._widths = {s: subjects[s.subject].widths[s.component] for s in sides_of(requests)}
        self._kinds = {side: subjects[side.subject].outputs for side in self._widths}
        self._infos = {name: subject.info for name, subject in subjects.items()}
        self._fingerprinted = fingerprinted
        self._classes = np.empty(0, np.int64)
        self._left_out: list[np.ndarray] = []
        self._padding = 0
        self._not_finite: dict[Side, list[np.ndarray]] = defaultdict(list)
        pairs = dict.fromkeys((each.a, each.b) for each in requests if settings.inspect_rows)
        self._pairs = [(a, b) for a, b in pairs if self._kinds[a] == self._kinds[b] == "scores"]
        self._labelled = [request for request in requests if request.choice.measure.needs_labels]
        self._on_scores = [request for request in requests if needs_scores(request)]
        self._probabilities: dict[Side, bool] = {}
        self._sigmoids: set[Side] = set()
        self._first_predictions_apart = first_predictions_apart
        self._probability_sums: ProbabilitySums | None = None

        widest = max(self._widths.values(), default=1)
        row_bytes = 16 * max(1, sum(self._widths.values()))
        self._rows_in_hand = int(
            np.clip(min(room // row_bytes, _VALUES_IN_HAND // widest), 1, CHUNK_ROWS)
        )
        self._rows_at_once = max(1, VALUES_AT_ONCE // widest)
        self._sample = RowSample(_sampled(requests, settings), _sample_size(widest), settings.seed)

    def add_all(self, rows: RowIndex, readers: Mapping[Side, Reader], progress: Progress) -> None:
        """From outputs that can be read by id."""

        def by_place(side: Side) -> Reader:
            return lambda places: readers[side](rows.ids[places])

        self.add(rows, {side: by_place(side) for side in self._widths}, progress)

    def add(
        self, rows: RowIndex, readers: Mapping[Side, Reader], progress: Progress | None = None
    ) -> None:
        """The readers take places among these rows."""
        if not (self._requests and len(rows)):
            return
        step = math.ceil(len(rows) / math.ceil(len(rows) / self._rows_in_hand))  # even slices
        for start in range(0, len(rows), step):
            places: Any = slice(start, start + step)
            if rows.scored is not None:
                places = start + np.flatnonzero(rows.scored[places])
            if len(some := rows[places]):
                scores = _in_one_place({side: readers[side](places) for side in self._widths})
                sound = self._sound(some, scores)
                if not sound.all():
                    self._left_out.append(some.ids[~sound])
                    some, scores = some[sound], {side: x[sound] for side, x in scores.items()}
                if len(some):
                    self._add(some, scores)
            if progress:
                progress(min(1, (start + step) / len(rows)))

    def _sound(self, rows: RowIndex, scores: Mapping[Side, Array]) -> np.ndarray:
        """Which rows can be scored: not padding, nor those on which a candidate has broken down."""
        left_out = filler_outputs(scores, self._infos, rows.ids)
        self._padding += int(left_out.sum())
        reference = next((x for side, x in scores.items() if side.subject == self._reference), None)
        for side, x in scores.items():
            if reference is None or side.subject == self._reference:
                refuse_row(side, rows.ids, is_not_finite(x), "NaN or infinity")
            elif (broken := is_not_finite(x, reference)).any():
                self._not_finite[side].append(rows.example_numbers[broken])
                left_out |= broken
        return ~left_out

    def _add(self, rows: RowIndex, scores: Mapping[Side, Array]) -> None:
        best = {}
        for side, x in scores.items():
            if side not in self._probabilities:
                first = to_host(x[:99])
                self._probabilities[side] = look_like_probabilities(first)
                if self._kinds[side] == "scores" and look_like_sigmoids(first):
                    self._sigmoids.add(side)
            if self._probabilities[side]:
                negative = to_host(x).min(axis=1) < 0
                refuse_row(side, rows.ids, negative, "a negative among probabilities")
            if self._kinds[side] == "classes":
                best[side] = predicted(to_host(x))
            elif self._kinds[side] == "scores" and x.shape[1] > 1:
                best[side] = _highest(x)
        for a, b in self._pairs:
            if a.subject == self._reference and a in best:
                tied = _at(scores[a], best[b]) == _at(scores[a], best[a])
                best[a] = np.where(tied, best[b], best[a])
        given = rows.labelled().labels
        self._check_labels(given)
        labels = [given] if self._labelled and given is not None else []
        self._classes = np.unique(np.concatenate([self._classes, *best.values(), *labels]))

        def preference(own: Side, other: Side) -> np.ndarray:
            both = np.stack([_at(scores[own], best[side]) for side in (own, other)])
            return np.asarray(
                np.subtract(*(_logarithm(both) if self._probabilities[own] else both))
            )

        reduced: dict[Hashable, np.ndarray] = {side: x[:, None] for side, x in best.items()}
        for a, b in self._pairs:
            if a in best:
                reduced[a, b] = (preference(a, b) + preference(b, a))[:, None]
        reduced |= self._terms(rows, scores)
        if self._fingerprinted:
            reduced[FINGERPRINTS] = np.column_stack(
                [_fingerprints(to_host(x)) for x in scores.values()]
            )
        self._store.add(OutputReducer, rows.ids, reduced)
        self._sample.add(rows.ids, scores)

    def _terms(self, rows: RowIndex, scores: Mapping[Side, Array]) -> dict[Any, np.ndarray]:
        # A row with no label is given the first class, and is left out when it is scored.
        labels = None if rows.labels is None else np.maximum(0, rows.labels)
        pairs: dict[tuple[Side, Side], SoftmaxPair] = {}
        terms = {}
        for request in self._on_scores:
            measure = request.choice.measure
            for swapped, (a, b) in enumerate(request.orders):
                if (from_softmax := measure.shortcuts.from_softmax) is None:
                    terms[request, swapped] = self._in_float64(request, swapped, scores, labels)
                    continue
                x, y = (
                    self._logits(side, scores, beside=other) for side, other in ((a, b), (b, a))
                )
                if (a, b) not in pairs:
                    pairs[a, b] = softmax_pair(x, y)
                    if a.subject == self._reference:
                        self._add_probabilities(rows, x, y, pairs[a, b])
                at_labels = None
                if measure.needs_labels and labels is not None:
                    at_labels = np.column_stack([_at(x, labels), _at(y, labels)])
                terms[request, swapped] = from_softmax(pairs[a, b], at_labels)
        return terms

    def _add_probabilities(self, rows: RowIndex, x: Array, y: Array, pair: SoftmaxPair) -> None:
        counted = np.ones(len(rows), bool)
        if self._first_predictions_apart and rows.positions is not None:
            counted = rows.positions != 0
        if self._probability_sums is None:
            self._probability_sums = ProbabilitySums(classes=x.shape[1])
        self._probability_sums.add((x, y), pair.log_totals, counted)

    def _logits(self, side: Side, scores: Mapping[Side, Array], beside: Side) -> Array:
        """A vocabulary of float32 logits stays as it is. Anything else is quick in float64."""
        x, pair = scores[side], (side, beside)
        single = all(scores[each].dtype.itemsize == 4 for each in pair)
        real = compat.array_namespace(x).isdtype(x.dtype, "real floating")
        if single and real and x.shape[1] >= _WIDE and not any(map(self._probabilities.get, pair)):
            return x
        exact = to_host(x).astype(np.float64, copy=False)
        return _logarithm(exact) if self._probabilities[side] else exact

    def _in_float64(
        self,
        request: Request,
        swapped: int,
        scores: Mapping[Side, Array],
        labels: np.ndarray | None,
    ) -> np.ndarray:
        parts = []
        for start in range(0, len(scores[request.a]), self._rows_at_once):
            some = slice(start, start + self._rows_at_once)
            a, b = (
                as_read_by(request, to_host(scores[x][some]), probabilities=self._probabilities[x])
                for x in (request.a, request.b)
            )
            parts.append(terms_of(request, swapped, a, b, None if labels is None else labels[some]))
        return np.concatenate(parts)

    def _check_labels(self, labels: np.ndarray | None) -> None:
        for request in self._labelled:
            if labels is None:
                raise InputError("Some batches have no labels. Give every example one.")
            classes = max(self._widths[request.a], self._widths[request.b])
            if (wrong := (labels < 0) | ((labels >= classes) & (classes > 1))).any():
                raise InputError(
                    f"A label is {labels[wrong][0]}, but the outputs' classes run from 0 to "
                    f"{max(classes, 2) - 1}."
                )

    def predictions(self, rows: RowIndex) -> Predictions:
        """Once all these rows have been added."""
        rows = rows.counted() if self._requests else rows[:0]
        if self._left_out:
            rows = rows[~np.isin(rows.ids, np.concatenate(self._left_out))]
        ids, readers = self._sample.readers()
        probabilities = {side for side, are in self._probabilities.items() if are}
        sample = Activations(rows[np.searchsorted(rows.ids, ids)], readers, self._widths)
        stored = self._store.readers()
        not_finite = {side: np.unique(np.concatenate(x)) for side, x in self._not_finite.items()}
        return Predictions(
            rows,
            stored,
            self._classes,
            probabilities,
            self._sigmoids,
            sample,
            self._padding,
            not_finite,
            self._probability_sums,
        )
