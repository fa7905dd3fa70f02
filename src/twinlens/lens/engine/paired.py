"""Scoring two layers of one width by setting each row beside its partner."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from twinlens.lens.components import Outputs, Side
from twinlens.lens.engine.activations import FLOAT_BYTES, Activations, chunk_rows
from twinlens.lens.engine.budget import Progress
from twinlens.lens.engine.collected_kind import (
    Cell,
    Collected,
    CollectedKind,
    InAnyOrder,
    Scores,
    or_nan,
)
from twinlens.lens.engine.means import VALUES_AT_ONCE, RowMeans, terms_in_order, terms_of
from twinlens.lens.subjects import Subject


class PairedKind(CollectedKind):
    name = "paired"
    averages_rows = True

    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        """Every pair takes its turn at some rows, since to read them may be to run a model."""
        layers, done = collected.layers, 0
        cells = {(r, int(score.swapped)): score for r, own in scores.items() for score in own}
        size = VALUES_AT_ONCE // max(layers.widths.values()) + 1
        if layers.rerun:
            size = chunk_rows(collected.room, FLOAT_BYTES * sum(layers.widths.values()))
        real = {cell: RowMeans(cell[0]) for cell in cells}
        by_pair: dict[tuple[Side, Side], list[Cell]] = {}
        for cell in cells:
            by_pair.setdefault((cell[0].a, cell[0].b), []).append(cell)
        for chunk in layers.rows.chunks(size):
            for pair, own in by_pair.items():
                a, b = (layers.on_host(side, chunk.ids).astype(np.float64) for side in pair)
                for cell in own:
                    real[cell].add(terms_of(*cell, a, b, None), chunk.blocks, chunk.groups)
            progress((done := done + len(chunk)) / len(layers.rows))
        floors = {cell: RowMeans(cell[0]) for cell in cells if cell[0].floor}
        for ids, partners in layers.shuffled(size, collected.settings.seed) if floors else ():
            for (request, swapped), means in floors.items():
                a, b = layers.on_host(request.a, ids), layers.on_host(request.b, partners)
                means.add(terms_of(request, swapped, a, b, None), 0 * ids)
        for cell, score in cells.items():
            real[cell].fill(score)
            if cell in floors:
                score.fill("shuffled", len(layers.rows), partial(floors[cell].score, "shuffled"))

    def in_any_order(self, cells: Sequence[Cell], tested: Activations, room: int) -> InAnyOrder:
        return lambda order: [
            or_nan(RowMeans(cell[0], terms_in_order(cell, tested, order)).score, "whole")
            for cell in cells
        ]

    def obstacle(self, a: Side, b: Side, subjects: Mapping[str, Subject], reads: Outputs) -> str:
        ours, theirs = (subjects[side.subject].widths[side.component] for side in (a, b))
        return (
            "" if ours == theirs else f"the layers have different widths: {ours:,} and {theirs:,}"
        )


PAIRED = PairedKind()
