"""The kinds of measure that must run the networks. They are costly, so they take a sample."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.components import LOGITS, Outputs, Side, by_subject
from twinlens.lens.declarations import Choice, Only, Option
from twinlens.lens.engine.budget import Budget, Progress, Settings, part_of
from twinlens.lens.engine.means import RowMeans
from twinlens.lens.engine.scores import Outcome, Score, Variant, empty_records
from twinlens.lens.measure_kind import Kind
from twinlens.lens.requests import Request, by_kind
from twinlens.lens.row_index import Batch, Inputs, RowIndex, Rows
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.levels import Property, by_level
from twinlens.lens.subjects import Opened, Subject

_EXAMPLES = Option("examples", 200, Only("from 2 to 1,000,000", lambda count: 2 <= count <= 10**6))


Compare = Callable[[Opened, Sequence[Request], Settings], Outcome]
"""The lens itself, for a measure that makes new layers and compares those."""


@dataclass(frozen=True)
class Work:
    """Requests that share one choice of measure, and its sample of the examples."""

    subjects: Mapping[str, Subject]
    requests: Sequence[Request]
    inputs: Inputs
    fit_inputs: Inputs | None
    settings: Settings
    budget: Budget
    progress: Progress
    compare: Compare
    by: Sequence[Property] = ()
    """As they are on the sample."""

    def batches(self, inputs: Inputs, positions: int = 2048) -> Iterator[Batch]:
        """One pass, in batches of about this many positions, however they are pooled into rows."""
        pooled = max(subject.positions_per_row for subject in self.subjects.values())
        return inputs.batches(max(4, positions // pooled))

    def look(self, batch: Batch, sides: Iterable[Side]) -> dict[Side, Rows]:
        return {
            Side(name, component): rows
            for name, components in by_subject(sides).items()
            for component, rows in self.subjects[name].look(batch, components).items()
        }

    def index_of(self, rows: Rows, batch: Batch) -> RowIndex:
        """What is known of these rows. Their blocks of the jackknife are their examples'."""
        assert batch.examples is not None
        examples, first = np.unique(batch.examples, return_index=True)
        groups = batch.groups[first].take(np.searchsorted(examples, rows.examples), mode="clip")
        index = RowIndex(np.full(len(groups), -1), groups, examples=rows.examples)
        for known in (batch.of_outputs.counted(), batch):
            if np.array_equal(known.example_numbers, rows.examples):
                index = replace(known[:], groups=groups)
        blocks = jackknife.block_count(self.inputs.groups)
        return replace(index, blocks=jackknife.assign(groups, blocks, self.settings.seed))


class RoleKind(Kind):
    runs_models = True
    options = MappingProxyType({"examples": _EXAMPLES})
    by_pair = True
    """Heavy models are taken a pair at a time, so that only two need be in memory."""
    fits_a_map = False
    """It needs `fit_inputs`."""

    def score(self, work: Work) -> Outcome:
        raise NotImplementedError

    def lack(self, side: Side, subject: Subject) -> str:
        """What one side lacks for this kind, if anything."""
        return subject.position_fault or lack_of_predictions(side, subject)

    def obstacle(self, a: Side, b: Side, subjects: Mapping[str, Subject], reads: Outputs) -> str:
        for side in (a, b):
            subject = subjects[side.subject]
            if subject.info.saved:
                return f"{side.subject} is saved activations, and this measure must run the network"
            if lack := self.lack(side, subject):
                return lack
        return ""


def lack_of_predictions(side: Side, subject: Subject) -> str:
    if subject.widths.get(LOGITS, 0) < 2 or subject.outputs != "scores":
        return f"{side.subject} makes no predictions: it gives no score for each class"
    return ""


def score_by_running(
    opened: Opened,
    requests: Sequence[Request],
    settings: Settings,
    budget: Budget,
    progress: Progress,
    compare: Compare,
) -> Outcome:
    assert opened.sampler is not None
    subjects = opened.subjects
    groups: dict[tuple[RoleKind, Choice, tuple[str, ...]], list[Request]] = defaultdict(list)
    for kind, own in by_kind(requests, RoleKind).items():
        for request in own:
            pair = (request.a.subject, request.b.subject)
            heavy = kind.by_pair and any(subjects[name].info.weight_bytes for name in pair)
            groups[kind, request.choice, pair if heavy else tuple(subjects)].append(request)

    outcome = Outcome()
    for number, ((kind, choice, in_use), some) in enumerate(groups.items()):
        budget.keep_only(subjects, in_use)
        report = part_of(progress, number, len(groups))
        try:
            inputs, fit_inputs = opened.sampler(choice.values["examples"], kind.fits_a_map)
        except Undefined as reason:
            for request in some:
                outcome.leave_empty(request, reason)
        else:
            asked = opened.by if any(request.broken_down for request in some) else ()
            by = [each.on_a_sample(opened.inputs, inputs) for each in asked]
            work = Work(subjects, some, inputs, fit_inputs, settings, budget, report, compare, by)
            outcome.extend(kind.score(work))
    return outcome


def shuffle_within(kinds: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Each row's random partner among others of its kind, or itself if alone."""
    order = np.lexsort([draws[: len(kinds)], kinds])
    firsts, counts = np.searchsorted(kinds[order], kinds[order]), np.bincount(kinds)[kinds[order]]
    others = np.empty_like(order)
    others[order] = order[firsts + (np.arange(len(order)) - firsts + 1) % counts]
    return others


class RunningScore(Score):
    def __init__(
        self, request: Request, swapped: bool, groups: int, *, keeps_terms: bool = False
    ) -> None:
        super().__init__(request, swapped, groups)
        self._real = RowMeans(request)
        self._shuffled = RowMeans(request)
        self._kept: dict[bool, list[tuple[RowIndex, np.ndarray]]] | None = (
            {False: [], True: []} if keeps_terms else None
        )

    def add(self, x: np.ndarray, y: np.ndarray, rows: RowIndex, *, shuffled: bool) -> None:
        measure = self.request.choice.measure
        terms = np.asarray(measure(x, y, **self.request.choice.values_for(measure.function)))
        (self._shuffled if shuffled else self._real).add(terms, rows.blocks)
        if self._kept is not None:
            self._kept[shuffled].append((rows, terms))

    def by_level(self, by: Property, work: Work) -> Iterator[tuple[int, "RunningScore"]]:
        """From the terms that it kept. A shuffled row may have had a partner from any level."""
        assert self._kept is not None
        parts = {}
        for shuffled, kept in self._kept.items():
            if kept:
                levels = [by.levels(rows, work.inputs, of_outputs=True) for rows, _ in kept]
                groups = np.concatenate([rows.groups for rows, _ in kept])
                terms = np.concatenate([terms for _, terms in kept])
                parts[shuffled] = by_level(np.concatenate(levels)), groups, terms
        places, groups, terms = parts[False]
        for level, own in places.items():
            rows = jackknife.with_blocks(RowIndex(own, groups[own]), work.settings.seed)
            score = RunningScore(self.request, self.swapped, rows.group_count)
            score._real.add(terms[own], rows.blocks)
            if True in parts and (moved := parts[True][0].get(level)) is not None:
                score._shuffled.add(parts[True][2][moved], np.zeros(len(moved), int))
            score.finish()
            yield level, score

    def finish(self) -> None:
        self._fill("whole", self._real)
        if self._shuffled.rows("shuffled"):
            self._fill("shuffled", self._shuffled)
        elif self.request.floor and not self.failed:
            self.caveat = "no shuffled baseline, since each batch holds only one example"
        for block in self.blocks:
            self._fill(block, self._real)

    def _fill(self, variant: Variant, means: RowMeans) -> None:
        self.fill(variant, means.rows(variant), partial(means.score, variant))


def running_scores(work: Work) -> dict[tuple[Side, Side], RunningScore]:
    """One for each order of each request."""
    return {
        sides: RunningScore(request, bool(swapped), work.inputs.groups, keeps_terms=bool(work.by))
        for request in work.requests
        for swapped, sides in enumerate(request.orders)
    }


def outcome_of(
    work: Work, scores: Iterable[RunningScore], caveat: Callable[[Score], str] | None = None
) -> Outcome:
    outcome = Outcome()
    for score in scores:
        score.finish()
        if caveat and not score.failed:
            score.caveat = caveat(score) or score.caveat
        record = score.record(score.rows)
        outcome.records.setdefault(score.request, []).append(record)
        for by in () if score.failed else work.by:
            try:
                for level, own in score.by_level(by, work):
                    outcome.add_level(by.name, by.level_name(level), [own.record(own.rows)])
            except Undefined as reason:
                empty = empty_records(score.request, reason)[score.swapped]
                outcome.add_level(by.name, "", [empty])
    return outcome
