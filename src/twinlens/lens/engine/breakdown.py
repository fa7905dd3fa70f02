"""What was collected, narrowed to each level of a property. No model is run again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens.engine.activations import Activations
from twinlens.lens.engine.collected_kind import Collected
from twinlens.lens.engine.look import summarised, survey
from twinlens.lens.requests import MAX_SCORES, Request, sides_of
from twinlens.lens.row_index import Inputs, RowIndex
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.levels import Property, by_level, require_few


def rows_by_level(
    by: Property, requests: Sequence[Request], collected: Collected, inputs: Inputs
) -> dict[int, RowIndex]:
    """The requests are all about the outputs, or all about layers. It may be `Undefined`."""
    layers, outputs = collected.layers.rows, collected.outputs.rows
    of_outputs = requests[0].kind.behavioural
    rows = outputs if of_outputs else layers
    if by.source == "labels" and rows.labels is None:
        rows = _with_labels_of_examples(rows, outputs)
    places = by_level(by.levels(rows, inputs, of_outputs=of_outputs))
    require_few(by.name, len(places))
    if len(places) * len(requests) > MAX_SCORES:
        raise InputError(
            f"By {by.name}, that is more than {MAX_SCORES:,} scores. Choose fewer levels, pairs, "
            "components or measures."
        )
    return {level: rows[own] for level, own in places.items()}


def _with_labels_of_examples(rows: RowIndex, outputs: RowIndex) -> RowIndex:
    """Where an example has one prediction, its label is that of all its rows."""
    examples = outputs.example_numbers
    one_each = not (np.diff(examples) == 0).any() and np.isin(rows.example_numbers, examples).all()
    if outputs.labels is None or not one_each:
        raise Undefined("these rows have no labels")
    return replace(rows, labels=outputs.labels[np.searchsorted(examples, rows.example_numbers)])


def narrowed(
    collected: Collected, requests: Sequence[Request], levels: dict[int, RowIndex]
) -> Iterator[tuple[int, Collected]]:
    """Each level as if its rows had been all that there was."""
    for level, rows in levels.items():
        rows = jackknife.with_blocks(rows, collected.settings.seed)
        if requests[0].kind.behavioural:
            yield level, replace(collected, outputs=collected.outputs.on(rows))
        else:
            yield level, replace(collected, layers=_layers_on(rows, requests, collected))


def _layers_on(rows: RowIndex, requests: Sequence[Request], collected: Collected) -> Activations:
    whole, distinct = collected.layers, None
    if whole.distinct is not None:
        distinct = rows[np.isin(rows.ids, whole.distinct.ids)]
    readers = {side: whole.readers[side] for side in sides_of(requests) if side in whole.readers}
    layers = replace(whole, rows=rows, distinct=distinct, readers=readers, rerun=False)
    return summarised(layers, survey(layers, collected.room, closely=False))
