"""The one way into the lens: collect each subject's rows, look at them, and score them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.backends.base import OnDevice
from twinlens.lens.cell_notes import Note
from twinlens.lens.components import LOGITS, Side
from twinlens.lens.engine import warnings
from twinlens.lens.engine.activations import Activations, Predictions
from twinlens.lens.engine.averaged_maps import mark_averaged_maps
from twinlens.lens.engine.breakdown import levels_sharing_work, narrowed, rows_by_level
from twinlens.lens.engine.budget import Budget, Progress, Settings, part_of, unwatched
from twinlens.lens.engine.collect import collect
from twinlens.lens.engine.collected_kind import Collected, CollectedKind, Level
from twinlens.lens.engine.disagreements import disagreements
from twinlens.lens.engine.layer_checks import BadValue, LayerChecks
from twinlens.lens.engine.look import Settled, look, not_finite
from twinlens.lens.engine.permuting import add_p_values
from twinlens.lens.engine.reducing import sample_bytes
from twinlens.lens.engine.scores import Outcome, Record, Score, empty_records
from twinlens.lens.pair_table_rules import caveat, obstacle, pair_tables
from twinlens.lens.requests import Request, by_kind, sides_of
from twinlens.lens.roles.role_kind import score_by_running
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.devices import HOST, Device
from twinlens.lens.stats.levels import Property
from twinlens.lens.subjects import Opened, Subject
from twinlens.support.memory import is_out_of_memory

Stages = Callable[[str], Progress]
"""It is given each stage's title, and returns who to tell how far that stage is."""


def no_stages(title: str) -> Progress:
    return unwatched


def run(
    opened: Opened, requests: Sequence[Request], settings: Settings, stages: Stages = no_stages
) -> Outcome:
    at_once = 2 if any(request.kind.runs_models for request in requests) else 1
    budget = Budget.of(
        opened.subjects, settings.memory, at_once=None if opened.inputs.one_pass else at_once
    )
    outcome, tables = Outcome(), pair_tables(opened.subjects)
    for request in requests:
        if reason := request.obstacle(opened.subjects) or obstacle(request, tables):
            outcome.leave_empty(request, reason)
    possible = [request for request in requests if request not in outcome.records]
    by_role = [request for request in possible if request.kind.runs_models]
    others = [request for request in possible if not request.kind.runs_models]
    budget = replace(budget, reserved=_require_room(opened, others, settings, budget))

    # Functional measures come first: they must sample a generator before it is used up.
    if by_role:
        progress = stages("Functional measures")
        outcome.extend(score_by_running(opened, by_role, settings, budget, progress, run))
    collected, of_roles = None, len(outcome.breakdown)
    for device in _devices(opened.subjects, sides_of(others)) if others else ():
        try:
            with device.in_float64():
                collected = _collect_look_score(
                    opened, others, settings, budget, stages, device, outcome
                )
            break
        except Exception as error:
            if device == HOST or not is_out_of_memory(error):
                raise
            del outcome.breakdown[of_roles:]
    for request in others if tables else ():
        if text := caveat(request, tables):
            outcome.add_note(request, Note("own", text=text))
    if settings.permutations:
        add_p_values(outcome, collected, stages("Permuting"))
    if settings.reference is None:
        mark_averaged_maps(outcome, opened.subjects)

    in_order = sorted(requests, key=lambda request: request.kind.runs_models)
    outcome.records = {request: outcome.records[request] for request in in_order}
    outcome.warnings += opened.noticed
    outcome.collected = collected if settings.reference else None
    return outcome


def _collect_look_score(
    opened: Opened,
    requests: Sequence[Request],
    settings: Settings,
    budget: Budget,
    stages: Stages,
    device: Device,
    outcome: Outcome,
) -> Collected:
    """It adds the requests' records to the `outcome`."""
    layers, outputs = collect(opened, requests, settings, budget, stages("Collecting"), device)
    _require_room(opened, requests, settings, budget)  # a stream's length is known only now
    layers, checks, settled, broken = _look(layers, outputs, opened, settings, budget)
    outcome.not_finite = broken | dict(outputs.not_finite)
    rows = jackknife.with_blocks(layers.rows, settings.seed)
    distinct = rows[~np.isin(rows.ids, settled.repeated)] if len(settled.repeated) else None
    layers = replace(layers, rows=rows, distinct=distinct)
    collected = _collected(layers, outputs, settled, opened, settings, budget)
    outputs = collected.outputs

    for by in opened.by:
        by.require_fit(opened.inputs)
    shared = (
        levels_sharing_work(opened.by[0], requests, collected, opened.inputs) if opened.by else {}
    )
    whole = replace(collected, levels=list(shared.values()))
    outcome.records |= _scored(requests, whole, outcome.not_finite, stages("Scoring"))
    for by in opened.by:
        progress = stages(f"Scoring by {by.name}")
        _break_down(by, requests, collected, shared, opened, outcome, progress)
        shared = {}
    outcome.said += [(None, phrase) for phrase in settled.said]
    outcome.said += [
        (side.subject, "outputs taken as probabilities") for side in outputs.probabilities
    ]
    if settings.inspect_rows:
        asked = (
            each
            for each in requests
            if each.kind.behavioural and not _fault(each, collected, outcome.not_finite)
        )
        pairs = dict.fromkeys((each.a, each.b) for each in asked)
        outcome.disagreements += disagreements(pairs, outputs, opened)
        outcome.warnings += warnings.about(requests, layers, checks, settings.sample)
    return collected


def _scored(
    requests: Sequence[Request],
    collected: Collected,
    not_finite: Collection[Side],
    progress: Progress,
) -> dict[Request, list[Record]]:
    layers, outputs = collected.layers, collected.outputs

    def rows_of(request: Request) -> RowIndex:
        if request.kind.samples_rows:
            return layers.without_repeats().rows
        return outputs.rows if request.kind.behavioural else layers.rows

    scores = {}
    for request in requests:
        width = max(layers.widths.get(side, 1) for side in (request.a, request.b))
        scores[request] = Score.of(request, rows_of(request).group_count, width)
    for request, own in scores.items():
        if fault := _fault(request, collected, not_finite):
            for score in own:
                score.fail(fault, rows=len(layers.rows))
    sound = by_kind(
        (request for request in requests if not scores[request][0].failed), CollectedKind
    )
    for number, (kind, some) in enumerate(sound.items()):
        own_scores = {request: scores[request] for request in some}
        kind.fill(own_scores, collected, part_of(progress, number, len(sound)))
    progress(1)
    return {
        request: [score.record(len(rows_of(request))) for score in own]
        for request, own in scores.items()
    }


def _break_down(
    by: Property,
    requests: Sequence[Request],
    collected: Collected,
    shared: Mapping[int, Level],
    opened: Opened,
    outcome: Outcome,
    progress: Progress,
) -> None:
    """Score each level's rows, of the layers and then of the outputs, which may be other rows."""
    for of_outputs in (False, True):
        some = [x for x in requests if x.broken_down and x.kind.behavioural == of_outputs]
        try:
            levels = rows_by_level(by, some, collected, opened.inputs) if some else {}
        except Undefined as reason:
            for request in some:
                outcome.add_level(by.name, "", empty_records(request, reason))
            continue
        for number, (level, own) in enumerate(narrowed(collected, some, levels, shared)):
            report = unwatched if of_outputs else part_of(progress, number, len(levels))
            for records in _scored(some, own, outcome.not_finite, report).values():
                outcome.add_level(by.name, by.level_name(level), records)
            if collected.settings.inspect_rows and not of_outputs:
                where = f"{by.name} {by.level_name(level)}"
                outcome.warnings += warnings.about_a_level(
                    some, own.layers, collected.layers, where
                )
    progress(1)


def _look(
    layers: Activations, outputs: Predictions, opened: Opened, settings: Settings, budget: Budget
) -> tuple[Activations, Mapping[Side, LayerChecks], Settled, dict[Side, np.ndarray]]:
    """NaN is bad input, but for that in the candidate of a check, whose layers are set aside."""
    look_at = partial(
        look,
        outputs=outputs,
        inputs=opened.inputs,
        room=budget.half,
        drop_first=settings.drop_first,
        closely=settings.inspect_rows,
    )
    try:
        return *look_at(layers), {}
    except BadValue:
        if settings.reference is None:
            raise
    found = not_finite(layers, budget.half)
    broken = {side: x for side, x in found.items() if side.subject != settings.reference}
    return *look_at(layers.without(broken)), broken


def _collected(
    layers: Activations,
    outputs: Predictions,
    settled: Settled,
    opened: Opened,
    settings: Settings,
    budget: Budget,
) -> Collected:
    rows, first_outputs = settled.of_outputs(outputs.rows), None
    if settings.reference and opened.first_predictions_apart:
        first = np.zeros(len(rows), bool) if rows.positions is None else rows.positions == 0
        if first.any() and not first.all():
            first_outputs, rows = outputs.on(rows[first].in_one_block()), rows[~first]
    outputs = outputs.on(jackknife.with_blocks(rows, settings.seed))
    return Collected(layers, outputs, settings, budget.half, first_outputs)


def _fault(request: Request, collected: Collected, not_finite: Collection[Side]) -> str:
    """Why what was collected gives this request no score, if that is so."""
    for side in (request.a, request.b):
        if side in not_finite:
            return f"{side} holds NaN or infinity"
        # A check sets each row beside its partner, which needs no spread among the rows.
        in_a_check = collected.settings.reference is not None
        summary = collected.layers.summaries.get(side)
        if summary and summary.fault and not (in_a_check and request.kind.averages_rows):
            return summary.fault
    return _no_class(request, collected.outputs)


def _no_class(request: Request, outputs: Predictions) -> str:
    sides = [side for side in (request.a, request.b) if side in outputs.sigmoids]
    if not (sides and request.kind.behavioural) or request.choice.measure.reads == "values":
        return ""
    return (
        f"{sides[0]} lies from 0 to 1 but does not sum to 1, as after a sigmoid; give the scores "
        "before it if only one class can be right, or else say that its outputs are values"
    )


def _require_room(
    opened: Opened, requests: Sequence[Request], settings: Settings, budget: Budget
) -> int:
    """What the largest piece of work needs. If that cannot fit, it is refused beforehand."""
    widths = {
        side: opened.subjects[side.subject].widths[side.component] for side in sides_of(requests)
    }
    needs = [(0, "", "")]
    for kind, own in by_kind(requests, CollectedKind).items():
        sizes = [
            kind.least_bytes(each, widths, opened.inputs.rows, settings.sample) for each in own
        ]
        largest = own[sizes.index(max(sizes))]
        fix = f"try {'a smaller sample' if kind.samples_rows else 'pooling'} or fewer measures"
        needs.append((max(sizes), f"Comparing {largest.a} with {largest.b}", fix))
    if settings.permutations:  # a pair of subjects at a time, in float64 and in two orders
        features: Counter[str] = Counter()
        for side, width in widths.items():
            features[side.subject] += width * (side.component != LOGITS)
        rows, most = min(opened.inputs.rows, settings.sample), features.most_common(2)
        size = 12 * rows * sum(width for _, width in most)
        needs.append((size, "Permuting", "lower sample, or choose fewer layers"))
    size, work, fix = max(needs)
    sample = sample_bytes(requests, widths, opened.inputs.output_rows, settings)
    if sample > size:
        work, fix = "The shuffled baseline of the outputs", "pass floors=False (--no-floors)"
    if size + sample:
        budget.require(size + sample, work, fix)
    return size + sample


def _devices(subjects: Mapping[str, Subject], sides: Sequence[Side]) -> list[Device]:
    """Where to try the work: on the layers' device if they all share one, and then on the host."""
    layers = [(subjects[name].backend, layer) for name, layer in sides if layer != LOGITS]
    found: list[Any] = [
        x.device_of(layer) if isinstance(x, OnDevice) else None for x, layer in layers
    ]
    # Only one library's devices can be compared with each other.
    shared = found and all(isinstance(x, Device) and x.xp is found[0].xp for x in found)
    return [found[0], HOST] if shared and all(x == found[0] for x in found) else [HOST]
