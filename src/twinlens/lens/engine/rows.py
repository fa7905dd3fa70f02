"""Scoring from the rows themselves. These measures cost n², so past a limit they take a sample."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from twinlens.errors import BadRow, Undefined
from twinlens.lens.components import PairTable, Side
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.activations import FLOAT_BYTES, Activations, sampled
from twinlens.lens.engine.budget import Progress
from twinlens.lens.engine.collected_kind import (
    Cell,
    Collected,
    CollectedKind,
    InAnyOrder,
    Scores,
    or_nan,
)
from twinlens.lens.engine.scores import Variant
from twinlens.lens.requests import Request
from twinlens.support.randomness import stream

FEWEST_ROWS = 3


def prepared(
    choice: Choice, rows: np.ndarray, ids: np.ndarray, blocks: np.ndarray, table: PairTable | None
) -> Any:
    """What a measure is given for one side. A `prepare` that asks is told each row's block."""
    rows = rows.astype(np.float64)
    rows.flags.writeable = False
    prepare, from_table = choice.measure.prepare, choice.measure.shortcuts.from_table
    if prepare is None:
        return rows
    options = choice.values_for(prepare)
    if table and from_table and (own := from_table(table, ids, **options)) is not None:
        return own
    if "blocks" in inspect.signature(prepare).parameters:
        options["blocks"] = blocks.astype(np.int64)
    return prepare(rows, **options)


class RowKind(CollectedKind):
    name = "rows"
    samples_rows = True

    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        sample = Sample(collected)
        work: list[tuple[Variant, Request]] = [("whole", request) for request in scores]
        work += [("shuffled", request) for request in scores if request.floor]
        left_out = [(block, request) for request in scores for block in scores[request][0].blocks]
        work += sorted(left_out, key=lambda each: each[0])  # so that what is prepared serves many
        for number, (variant, request) in enumerate(work):
            for score in scores[request]:
                compute = partial(sample.score, request, variant, score.swapped)
                score.fill(variant, len(sample.places(variant)), compute)
            progress((number + 1) / len(work))

    def least_bytes(
        self, request: Request, widths: Mapping[Side, int], rows: int, sample: int
    ) -> int:
        rows = min(rows, sample)
        return (5 * rows + 2 * (widths[request.a] + widths[request.b])) * rows * FLOAT_BYTES

    def in_any_order(self, cells: Sequence[Cell], tested: Activations, room: int) -> InAnyOrder:
        choice, rows = cells[0][0].choice, tested.rows
        options = choice.values_for(choice.measure.function)
        reorder = choice.measure.shortcuts.reorder

        def prepare(side: Side, order: Any = slice(None)) -> Any:
            ids = rows.ids[order]
            x = tested.on_host(side, ids)
            return prepared(choice, x, ids, rows.blocks, tested.tables.get(side))

        unmoved = cache(prepare)

        def scores(order: np.ndarray) -> list[float]:
            @cache
            def moved(side: Side) -> Any:
                return reorder(unmoved(side), order) if reorder else prepare(side, order)

            def score(request: Request, swapped: int) -> float:
                x, y = unmoved(request.a), moved(request.b)
                return float(choice.measure(*((y, x) if swapped else (x, y)), **options))

            return [or_nan(score, *cell) for cell in cells]

        return scores

    def groups_for_an_interval(self, width: int) -> int:
        return 40

    def corrects_bias(self, *, distance: bool) -> bool:
        """Who a row's neighbours are depends on how many rows there are, and that is not bias."""
        return False


ROWS = RowKind()


class Sample:
    """The sampled rows, and the latest of what was prepared from them, as memory allows."""

    def __init__(self, collected: Collected) -> None:
        self._layers, self._seed = collected.layers.without_repeats(), collected.settings.seed
        rows = self._layers.rows
        self._rows = rows[sampled(rows.ids, collected.settings.sample, self._seed)]
        self._room = collected.room - 5 * len(self._rows) ** 2 * FLOAT_BYTES
        self._prepared: OrderedDict[tuple[Any, ...], Any] = OrderedDict()

    def places(self, variant: Variant) -> np.ndarray:
        if variant == "shuffled":
            return stream("shuffled sample", self._seed).permutation(len(self._rows))
        if variant == "whole":
            return np.arange(len(self._rows))
        return np.flatnonzero(self._rows.blocks != variant)

    def score(self, request: Request, variant: Variant, swapped: bool) -> float:
        ids = self._rows.ids[self.places(variant)]
        if len(ids) < FEWEST_ROWS:
            raise Undefined(f"it needs at least {FEWEST_ROWS} rows, and there are {len(ids)}")
        unshuffled = "whole" if variant == "shuffled" else variant
        x, y = self._layer(request, request.a, unshuffled), self._layer(request, request.b, variant)
        measure = request.choice.measure
        try:
            options = request.choice.values_for(measure.function)
            value: float = measure(*((y, x) if swapped else (x, y)), **options)
            return value
        except BadRow as bad:
            raise Undefined(f"row {ids[bad.row]} {bad.problem}") from None

    def _layer(self, request: Request, side: Side, variant: Variant) -> Any:
        """What the measure is given for one side."""
        choice, prepare = request.choice, request.choice.measure.prepare
        key = (side, variant, prepare, repr(choice.values_for(prepare) if prepare else {}))
        if key not in self._prepared:
            rows, table = self._rows[self.places(variant)], self._layers.tables.get(side)
            try:
                x = self._layers.on_host(side, rows.ids)
                self._prepared[key] = prepared(choice, x, rows.ids, rows.blocks, table)
            except BadRow as bad:
                raise Undefined(f"row {rows.ids[bad.row]} of {side} {bad.problem}") from None
            except Undefined as reason:
                raise Undefined(f"in {side}, {reason}") from None
            while len(self._prepared) > 2 and _size(tuple(self._prepared.values())) > self._room:
                self._prepared.popitem(last=False)
        self._prepared.move_to_end(key)
        return self._prepared[key]


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
