"""Look: go over the rows before any is scored, and settle which of them count."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from twinlens.errors import counted
from twinlens.lens.backends.padding import filler_rows
from twinlens.lens.components import Side
from twinlens.lens.engine import repeats
from twinlens.lens.engine.activations import (
    CHUNK_ROWS,
    FLOAT_BYTES,
    Activations,
    Predictions,
    chunk_rows,
)
from twinlens.lens.engine.layer_checks import LayerChecks, refuse_out_of_range
from twinlens.lens.row_index import Inputs, RowIndex
from twinlens.lens.stats.devices import HOST
from twinlens.support.randomness import stream

_TYPICAL_OF = 15
_CACHED_BYTES = 2**24
"""Rows that are worked on within this stay in a processor's cache, which is twice as fast."""
_TELLING_FEATURES = 64
"""With fewer in all, rows of whole numbers can be equal by chance."""


@dataclass
class Survey:
    """What one pass over the rows shows."""

    checks: dict[Side, LayerChecks]
    fingerprints: np.ndarray
    """Of each row, over all the layers."""
    fillers: np.ndarray
    """In how many layers each row is one value throughout."""


@dataclass
class Settled:
    """What `look` decided."""

    said: list[str] = field(default_factory=list)
    padding: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The ids of rows that are no examples at all."""
    group_of: np.ndarray | None = None
    """For each group, the first that is identical to it."""
    repeated: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The ids of the rows whose example came earlier too."""

    def of_outputs(self, rows: RowIndex) -> RowIndex:
        return self.regrouped(rows[~np.isin(rows.ids, self.padding)] if len(self.padding) else rows)

    def regrouped(self, rows: RowIndex) -> RowIndex:
        return rows if self.group_of is None else replace(rows, groups=self.group_of[rows.groups])


def look(
    layers: Activations,
    outputs: Predictions,
    inputs: Inputs,
    room: int,
    *,
    drop_first: bool | None,
    closely: bool,
) -> tuple[Activations, Mapping[Side, LayerChecks], Settled]:
    """It gives the layers on the rows that count, with their summaries, and refuses a row that is
    not numbers."""
    settled, rows, after_first = Settled(), layers.rows, None
    if drop_first is None and not layers.rerun and _has_later_positions(rows):
        found, after_first = _survey_first_positions_last(layers, room, closely=closely)
    else:
        found = survey(layers, room, closely=closely)
    counts = np.ones(len(rows), bool)
    if not inputs.as_given and rows.examples is None:
        padding = filler_rows(found.fillers, len(found.checks), found.fingerprints)
        counts, settled.padding = ~padding, rows.ids[padding]
    if left_out := max(len(settled.padding), outputs.padding):
        settled.said.append(f"without {counted(left_out, 'row')} of padding")

    prints: repeats.Fingerprints | None
    if (identities := inputs.identities) is not None:
        prints = repeats.of_examples(rows, identities)
    elif found.checks:
        prints = _of_layers(rows, found, counts)
    else:
        prints = repeats.of_outputs(outputs)
    if prints and not layers.tables:
        settled.repeated = repeats.repeated_rows(prints)
    if inputs.as_given:
        return summarised(layers, found), found.checks, settled

    if identities is not None and outputs.rows.group_count > rows.group_count:
        prints = repeats.of_examples(outputs.rows, identities)  # the layers are on a sample
    settled.group_of = repeats.identical_groups(prints, inputs.groups) if prints else None
    if settled.group_of is not None:
        copies = np.sum(settled.group_of != np.arange(len(settled.group_of)))
        settled.said.append(f"with identical examples in one group ({copies:,} are repeats)")
    if drop_first is None and any(own.first_dominates for own in found.checks.values()):
        counts &= rows.positions != 0
        settled.said.append("similarity without the first position, which dominates")
    layers = replace(layers, rows=settled.regrouped(rows if counts.all() else rows[counts]))
    if after_first and np.array_equal(counts, rows.positions != 0):
        found = after_first
    elif not counts.all():
        found = survey(layers, room, closely=closely)
    return summarised(layers, found), found.checks, settled


def not_finite(layers: Activations, room: int) -> dict[Side, np.ndarray]:
    """For each layer that holds NaN or infinity, the examples on which it does."""
    found: dict[Side, list[np.ndarray]] = {}
    for chunk in _chunks(layers, room):
        for side in layers.readers:
            broken = ~np.isfinite(layers.on_host(side, chunk.ids)).all(axis=1)
            if broken.any():
                found.setdefault(side, []).append(chunk.example_numbers[broken])
    return {side: np.unique(np.concatenate(examples)) for side, examples in found.items()}


def _chunks(layers: Activations, room: int) -> Iterator[RowIndex]:
    widths = layers.widths.values()
    in_hand = sum(widths) if layers.rerun else max(widths, default=1)
    if layers.device == HOST and not layers.rerun:
        room = min(room, _CACHED_BYTES)
    return layers.rows.chunks(chunk_rows(room / 2, 2 * FLOAT_BYTES * in_hand))


def summarised(layers: Activations, found: Survey) -> Activations:
    return replace(layers, summaries={side: own.summary for side, own in found.checks.items()})


def _has_later_positions(rows: RowIndex) -> bool:
    return rows.positions is not None and bool(rows.positions.any())


def _survey_first_positions_last(
    layers: Activations, room: int, *, closely: bool
) -> tuple[Survey, Survey]:
    """Of all the rows, and of those after the first position, in one pass over them."""
    first = np.asarray(layers.rows.positions == 0)
    later = survey(replace(layers, rows=layers.rows[~first]), room, closely=closely)
    so_far = {side: checks.copy() for side, checks in later.checks.items()}
    firsts = survey(replace(layers, rows=layers.rows[first]), room, so_far, closely=closely)
    order = np.argsort(np.argsort(first, kind="stable"))
    prints = np.concatenate([later.fingerprints, firsts.fingerprints])[order]
    fillers = np.concatenate([later.fillers, firsts.fillers])[order]
    return Survey(firsts.checks, prints, fillers), later


def survey(
    layers: Activations, room: int, so_far: dict[Side, LayerChecks] | None = None, *, closely: bool
) -> Survey:
    count, done = len(layers.rows), 0
    found = Survey(so_far or {}, np.zeros(count, np.uint64), np.zeros(count, np.uint16))
    for chunk in _chunks(layers, room):
        places, done = slice(done, done + len(chunk)), done + len(chunk)
        for side, read in layers.readers.items():
            x = read(chunk.ids)
            if side not in found.checks:
                among = chunk.ids if layers.rerun else layers.rows.ids[:CHUNK_ROWS]
                some = stream("typical rows").permutation(among)[:_TYPICAL_OF]
                found.checks[side] = LayerChecks(side, layers.on_host(side, some), layers.device)
            checks = found.checks[side]
            if closely:
                found.fillers[places] += checks.one_value_throughout(x)
            if (prints := checks.add(x, chunk, closely=closely)) is None:
                refuse_out_of_range(side, layers.on_host(side, chunk.ids), chunk.ids)
            found.fingerprints[places] = found.fingerprints[places] * np.uint64(3) + prints
    return found


def _of_layers(rows: RowIndex, found: Survey, counts: np.ndarray) -> repeats.Fingerprints | None:
    checks = found.checks.values()
    whole_numbers = all(own.whole_numbers for own in checks)
    features = sum(len(own.summary.mean) for own in checks)
    if not found.fingerprints.any() or (whole_numbers and features < _TELLING_FEATURES):
        return None
    telling = counts & (found.fillers < len(checks))  # a ReLU makes the others equal by chance
    if telling.all():
        return repeats.Fingerprints(rows, found.fingerprints)
    return repeats.Fingerprints(rows[telling], found.fingerprints[telling])
