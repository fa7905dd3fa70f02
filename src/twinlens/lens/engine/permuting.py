"""Permutation tests. Some of the rows are held in memory, and scored in many orders."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.cell_notes import Note
from twinlens.lens.components import Side
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.activations import Activations
from twinlens.lens.engine.budget import Progress, part_of
from twinlens.lens.engine.collected_kind import Cell, Collected, CollectedKind
from twinlens.lens.engine.look import summarised, survey
from twinlens.lens.engine.outputs import OUTPUTS
from twinlens.lens.engine.scores import TEST_COLUMNS, Outcome
from twinlens.lens.engine.store import Reader
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.stats import jackknife, permutation
from twinlens.lens.stats.devices import HOST


def add_p_values(outcome: Outcome, collected: Collected | None, progress: Progress) -> None:
    """A family is one pair of subjects and one measure. Its layers get the same permutations."""
    families: dict[tuple[str, str, Choice], list[Request]] = defaultdict(list)
    for request, records in outcome.records.items():
        for record in records:
            record |= dict.fromkeys(TEST_COLUMNS, math.nan)
        if all(math.isnan(record["value"]) for record in records):
            continue
        if not isinstance(request.kind, CollectedKind) or request.choice.measure.needs_labels:
            outcome.add_note(
                request, Note("no p-value", reason="its rows cannot be permuted alone")
            )
        else:
            families[request.a.subject, request.b.subject, request.choice].append(request)

    for number, family in enumerate(families.values()):
        assert collected is not None
        whole = _layers_for(family[0], collected)
        all_rows = len(whole.rows)
        if family[0].kind.behavioural:
            whole = OUTPUTS.testable(family[0], collected.outputs)
            all_rows = len(collected.outputs.rows)
        settings = collected.settings
        try:
            design = permutation.design(whole.rows.groups, settings.sample, settings.seed)
        except Undefined as reason:
            for request in family:
                outcome.add_note(request, Note("no p-value", reason=reason))
            continue
        tested = _in_memory(whole, sides_of(family), design, settings.seed, collected.room)
        report = part_of(progress, number, len(families))
        observed = _test(family, tested, design, outcome, collected, report)
        for (request, swapped), value in observed.items() if len(design.rows) < all_rows else ():
            note = Note("tested on fewer", rows=len(design.rows), of=all_rows, value=value)
            outcome.add_note(request, note, swapped)


def with_groups_permuted(request: Request, collected: Collected, times: int) -> list[float]:
    """What a measure of layers gives between unrelated ones that have these groups."""
    kind, settings, whole = request.kind, collected.settings, _layers_for(request, collected)
    assert isinstance(kind, CollectedKind)
    design = permutation.design(whole.rows.groups, settings.sample, settings.seed)
    tested = _in_memory(whole, sides_of([request]), design, settings.seed, collected.room)
    score = kind.in_any_order([(request, 0)], tested, collected.room)
    _, *orders = design.orders(times, settings.seed)
    return [float(score(order)[0]) for order in orders]


def _layers_for(request: Request, collected: Collected) -> Activations:
    return collected.layers.without_repeats() if request.kind.samples_rows else collected.layers


def _in_memory(
    whole: Activations, sides: Sequence[Side], design: permutation.Design, seed: int, room: int
) -> Activations:
    rows = jackknife.with_blocks(replace(whole.rows[design.rows], groups=design.groups), seed)
    ids, widths = np.sort(rows.ids), {side: whole.widths[side] for side in sides}

    def reader(x: np.ndarray) -> Reader:
        return lambda some: x[np.searchsorted(ids, some)]

    readers = {side: reader(whole.on_host(side, ids)) for side in sides}
    tested = Activations(rows, readers, widths, HOST, tables=whole.tables)
    return summarised(tested, survey(tested, room, closely=False)) if whole.summaries else tested


def _test(
    family: Sequence[Request],
    tested: Activations,
    design: permutation.Design,
    outcome: Outcome,
    collected: Collected,
    progress: Progress,
) -> dict[Cell, float]:
    """It gives the scores that were tested."""
    kind, measure, settings = family[0].kind, family[0].choice.measure, collected.settings
    assert isinstance(kind, CollectedKind)
    cells = [
        (request, swapped)
        for request in family
        for swapped, record in enumerate(outcome.records[request])
        if not math.isnan(record["value"])
    ]
    score = kind.in_any_order(cells, tested, collected.room)
    scores = np.empty((settings.permutations + 1, len(cells)))
    for number, order in enumerate(design.orders(settings.permutations, settings.seed)):
        scores[number] = score(order)
        progress((number + 1) / len(scores))

    sound = np.isfinite(scores).all(axis=0)
    for request in dict.fromkeys(cells[place][0] for place in np.flatnonzero(~sound)):
        outcome.add_note(request, Note("no p-value", reason="it is undefined for some orders"))
    if sound.any():
        distance = measure.direction == "distance"
        best = -measure.range[0] if distance else measure.range[1]
        found = asdict(permutation.judge(scores[:, sound] * (-1 if distance else 1), best))
        for column, place in enumerate(np.flatnonzero(sound)):
            request, swapped = cells[place]
            outcome.records[request][swapped] |= {name: x[column] for name, x in found.items()}
    return {cells[place]: scores[0, place] for place in np.flatnonzero(sound)}
