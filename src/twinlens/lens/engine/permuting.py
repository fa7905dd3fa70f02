"""Permutation tests. The rows are read again, held in memory, and scored in many orders."""

import math
from collections import defaultdict
from collections.abc import Collection, Generator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import psutil

from twinlens.errors import InputError, Undefined
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.budget import BATCH_ROWS, WORKING_BYTES
from twinlens.lens.engine.kind import Cell, Held, StreamedKind
from twinlens.lens.engine.passes import Progress, Settings
from twinlens.lens.engine.scores import TEST_COLUMNS, Outcome
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.stats import jackknife, permutation
from twinlens.lens.subjects import LOGITS, Batch, Opened, Side, by_subject
from twinlens.lens.tables import pair_tables
from twinlens.support.sizes import in_bytes

_OUTPUT_VALUES, _FEWEST_OUTPUT_ROWS = 2**22, 200


def add_p_values(
    opened: Opened,
    requests: Sequence[Request],
    outcome: Outcome,
    settings: Settings,
    progress: Progress,
) -> Generator[Collection[str], None, None]:
    """The requests are all of layers, or all of outputs. Steps are as in `steps.py`."""
    for request in requests:
        for record in outcome.records[request]:
            record |= dict.fromkeys(TEST_COLUMNS, math.nan)
    defined = [r for r in requests if not all(math.isnan(x["value"]) for x in outcome.records[r])]
    families: dict[tuple[str, str, Choice], list[Request]] = defaultdict(list)
    for request in defined:
        if not isinstance(request.kind, StreamedKind) or request.choice.measure.needs_labels:
            outcome.add_note(request, "no p-value: its rows cannot be permuted alone")
        else:
            families[request.a.subject, request.b.subject, request.choice].append(request)
    if not (tested := [request for family in families.values() for request in family]):
        return
    try:
        held, design, all_rows = yield from _hold(opened, sides_of(tested), settings)
    except Undefined as reason:
        for request in tested:
            outcome.add_note(request, f"no p-value: {reason}")
        return
    for number, family in enumerate(families.values()):

        def report(share: float, number: int = number) -> None:
            progress((number + share) / len(families))

        observed = _test(family, held, design, outcome, settings, report)
        for (request, swapped), value in observed.items() if len(design.rows) < all_rows else ():
            rows = f"{len(design.rows):,} of the {all_rows:,} rows"
            outcome.add_note(request, f"tested on {rows}, where it is {value:.3g}", swapped)


def _hold(
    opened: Opened, sides: Sequence[Side], settings: Settings
) -> Generator[Collection[str], None, tuple[Held, permutation.Design, int]]:
    inputs, subjects = opened.inputs, opened.subjects
    widths = {side: subjects[side.subject].widths[side.component] for side in sides}
    outputs, most = sides[0].component == LOGITS, settings.sample
    if outputs:  # a language model has tens of thousands of classes
        most = min(most, max(_FEWEST_OUTPUT_ROWS, _OUTPUT_VALUES // max(widths.values())))

    def counted(batch: Batch) -> Any:
        return batch.scored if outputs and batch.scored is not None else slice(None)

    places = [(b.ids[counted(b)], b.groups[counted(b)]) for b in inputs.batches(BATCH_ROWS)]
    ids, groups = map(np.concatenate, zip(*places, strict=True))
    ids, groups = np.sort(ids), groups[np.argsort(ids)]
    design = permutation.design(groups, most, settings.seed)
    chosen, wanted = ids[design.rows], groups[design.rows]
    size = 16 * len(chosen) * sum(widths.values())
    if size > (room := settings.memory or psutil.virtual_memory().available):
        raise InputError(
            f"The permutations need about {in_bytes(size)}, and the budget is {in_bytes(room)}. "
            "Lower sample, choose fewer layers, or raise memory."
        )

    values, order = (
        {side: np.empty((len(chosen), widths[side])) for side in sides},
        chosen.argsort(),
    )
    for name, components in by_subject(sides).items():
        yield subjects if len(subjects) <= 2 else [name]
        for batch in inputs.batches(BATCH_ROWS // 32, lambda own: np.isin(own, wanted)):
            if (kept := np.isin(batch.ids, chosen)).any():
                rows = order[np.searchsorted(chosen, batch.ids[kept], sorter=order)]
                for component, x in subjects[name].read(batch, components).items():
                    values[Side(name, component)][rows] = x[kept]
    for x in values.values():
        x.flags.writeable = False
    blocks = jackknife.block_count(int(design.groups[-1]) + 1)
    own_blocks = jackknife.assign(design.groups, blocks, settings.seed)
    spare = min(room - size, settings.memory or WORKING_BYTES)
    return Held(values, chosen, own_blocks, pair_tables(subjects), spare), design, len(ids)


def _test(
    family: Sequence[Request],
    held: Held,
    design: permutation.Design,
    outcome: Outcome,
    settings: Settings,
    progress: Progress,
) -> dict[Cell, float]:
    """One pair of subjects and one measure: every pair of layers gets the same permutations.

    It gives the scores that were tested.
    """
    kind, measure = family[0].kind, family[0].choice.measure
    assert isinstance(kind, StreamedKind)
    cells = [
        (request, swapped)
        for request in family
        for swapped, record in enumerate(outcome.records[request])
        if not math.isnan(record["value"])
    ]
    score = kind.in_any_order(cells, held)
    scores = np.empty((settings.permutations + 1, len(cells)))
    for number, order in enumerate(design.orders(settings.permutations, settings.seed)):
        scores[number] = score(order)
        progress((number + 1) / len(scores))

    sound = np.isfinite(scores).all(axis=0)
    for request in dict.fromkeys(cells[place][0] for place in np.flatnonzero(~sound)):
        outcome.add_note(request, "no p-value: it is undefined for some of the permutations")
    if sound.any():
        distance = measure.direction == "distance"
        best = -measure.range[0] if distance else measure.range[1]
        found = asdict(permutation.judge(scores[:, sound] * (-1 if distance else 1), best))
        for column, place in enumerate(np.flatnonzero(sound)):
            request, swapped = cells[place]
            outcome.records[request][swapped] |= {name: x[column] for name, x in found.items()}
    return {cells[place]: scores[0, place] for place in np.flatnonzero(sound)}
