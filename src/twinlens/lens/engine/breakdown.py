"""What was collected, narrowed to each level of a property. No model is run again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens.engine.activations import Activations
from twinlens.lens.engine.collected_kind import Collected, Level
from twinlens.lens.engine.look import summarised, survey
from twinlens.lens.requests import MAX_SCORES, Request, sides_of
from twinlens.lens.row_index import Inputs, RowIndex
from twinlens.lens.stats import jackknife
from twinlens.lens.stats.levels import Property, by_level, require_few

_MANY_GROUPS = 200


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
    return {level: _some(rows, own) for level, own in places.items()}


def _some(rows: RowIndex, places: np.ndarray) -> RowIndex:
    """Rows whose groups are their ids are known to be independent, which saves a sort."""
    some = rows[places]
    return replace(some, groups=some.ids) if rows.groups is rows.ids else some


def _with_labels_of_examples(rows: RowIndex, outputs: RowIndex) -> RowIndex:
    """Where an example has one prediction, its label is that of all its rows."""
    examples = outputs.example_numbers
    one_each = not (np.diff(examples) == 0).any() and np.isin(rows.example_numbers, examples).all()
    if outputs.labels is None or not one_each:
        raise Undefined("these rows have no labels")
    return replace(rows, labels=outputs.labels[np.searchsorted(examples, rows.example_numbers)])


def _in_blocks(rows: RowIndex, seed: int) -> RowIndex:
    """A level with many groups keeps the whole's blocks, which hold nearly equal shares of them."""
    return rows if _keeps_blocks(rows) else jackknife.with_blocks(rows, seed)


def _keeps_blocks(rows: RowIndex) -> bool:
    return (
        rows.group_count >= _MANY_GROUPS
        and np.count_nonzero(np.bincount(rows.blocks)) == jackknife.BLOCKS
    )


def levels_sharing_work(
    by: Property, requests: Sequence[Request], collected: Collected, inputs: Inputs
) -> dict[int, Level]:
    """The levels whose work on the layers can be shared with the whole's."""
    some = [each for each in requests if each.broken_down and not each.kind.behavioural]
    try:
        levels = rows_by_level(by, some, collected, inputs) if some else {}
    except Undefined:
        return {}
    return {level: Level(rows, {}) for level, rows in levels.items() if _keeps_blocks(rows)}


def narrowed(
    collected: Collected,
    requests: Sequence[Request],
    levels: Mapping[int, RowIndex],
    shared: Mapping[int, Level],
) -> Iterator[tuple[int, Collected]]:
    """Each level as if its rows had been all that there was."""
    for level, rows in levels.items():
        rows = _in_blocks(rows, collected.settings.seed)
        if requests[0].kind.behavioural:
            yield level, replace(collected, outputs=collected.outputs.on(rows))
        else:
            layers = _layers_on(rows, requests, collected)
            worked_out = shared[level].worked_out if level in shared else {}
            yield level, replace(collected, layers=layers, worked_out=worked_out)


def _layers_on(rows: RowIndex, requests: Sequence[Request], collected: Collected) -> Activations:
    whole, distinct = collected.layers, None
    if whole.distinct is not None:
        distinct = rows[np.isin(rows.ids, whole.distinct.ids)]
    readers = {side: whole.readers[side] for side in sides_of(requests) if side in whole.readers}
    layers = replace(whole, rows=rows, distinct=distinct, readers=readers, rerun=False)
    return summarised(layers, survey(layers, collected.room, closely=False))
