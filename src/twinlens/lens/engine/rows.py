"""Scoring from the rows themselves. These measures cost n², so past a limit they take a sample."""

import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from twinlens.errors import BadRow, Undefined
from twinlens.lens.declarations import Choice
from twinlens.lens.engine.kind import (
    FLOAT_BYTES,
    Cell,
    Held,
    InAnyOrder,
    Pass,
    Scorer,
    Sizes,
    StreamedKind,
    Variant,
    or_nan,
)
from twinlens.lens.engine.reading import Chunk
from twinlens.lens.engine.snapshots import State, nest
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.subjects import PairTable, Side
from twinlens.support.randomness import scramble, stream

FEWEST_ROWS = 3


def sampled(ids: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The places of the rows whose random keys are lowest, so that batching does not matter."""
    chosen = np.argsort(scramble(ids, "sample", seed))[:count]
    return np.asarray(chosen[np.argsort(ids[chosen])])


def prepared(
    choice: Choice, rows: np.ndarray, ids: np.ndarray, blocks: np.ndarray, table: PairTable | None
) -> Any:
    """What a measure is given for one side. A `prepare` that asks is told each row's block."""
    prepare, from_table = choice.measure.prepare, choice.measure.shortcuts.from_table
    if prepare is None:
        return rows
    options = choice.values_for(prepare)
    if table and from_table and (own := from_table(table, ids, **options)) is not None:
        return own
    if "blocks" in inspect.signature(prepare).parameters and "blocks" not in options:
        options["blocks"] = blocks
    return prepare(rows, **options)


class RowKind(StreamedKind):
    name = "rows"
    samples_rows = True

    def scorer(self, work: Pass, sizes: Sizes, blocks: range, seed: int) -> Scorer:
        return RowScorer(work.requests, sizes, seed, work.spare_bytes)

    def costs(self, request: Request, sizes: Sizes, blocks: int) -> Iterator[tuple[Hashable, int]]:
        sample = min(sizes.sample, sizes.rows)
        yield "distances", 5 * sample**2 * FLOAT_BYTES
        for side in (request.a, request.b):
            yield ("sample", side), 2 * sample * sizes.widths[side] * FLOAT_BYTES

    def in_any_order(self, cells: Sequence[Cell], held: Held) -> InAnyOrder:
        choice = cells[0][0].choice
        options, reorder = (
            choice.values_for(choice.measure.function),
            choice.measure.shortcuts.reorder,
        )

        def prepare(side: Side, order: Any = slice(None)) -> Any:
            rows = held.values[side][order]
            return prepared(choice, rows, held.ids[order], held.blocks, held.tables.get(side))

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

    def corrects_bias(self, *, distance: bool) -> bool:
        """Who a row's neighbours are depends on how many rows there are, and that is not bias."""
        return False


ROWS = RowKind()


class RowScorer(Scorer):
    def __init__(
        self, requests: Sequence[Request], sizes: Sizes, seed: int, cache_bytes: int
    ) -> None:
        self._sample, self._seed, self._cache_bytes = sizes.sample, seed, cache_bytes
        self._tables = sizes.tables
        self._ids = self._blocks = np.empty(0, np.int64)
        self._values: dict[Side, np.ndarray] = {}
        self._sides = sides_of(requests)
        self._prepared: OrderedDict[tuple[Any, ...], Any] = OrderedDict()

    def add(self, chunk: Chunk) -> None:
        ids = np.concatenate([self._ids, chunk.batch.ids[chunk.order]])
        chosen = sampled(ids, self._sample, self._seed)
        old = chosen < len(self._ids)
        for side in self._sides:
            values = np.empty((len(chosen), chunk.values[side].shape[1]))
            values[~old] = chunk.values[side][chunk.order[chosen[~old] - len(self._ids)]]
            if side in self._values:
                values[old] = self._values[side][chosen[old]]
            self._values[side] = values
        self._blocks = np.concatenate([self._blocks, chunk.blocks])[chosen]
        self._ids = ids[chosen]

    def state(self) -> State:
        values = {str(side): rows for side, rows in self._values.items()}
        return {"ids": self._ids, "blocks": self._blocks} | nest({"values": values})

    def restore(self, state: State) -> None:
        self._ids, self._blocks = state["ids"], state["blocks"]
        self._values = {side: state[f"values/{side}"] for side in self._sides}

    def rows(self, request: Request, variant: Variant) -> int:
        return len(self._which(variant))

    def score(self, request: Request, variant: Variant, swapped: bool) -> float:
        if (rows := self.rows(request, variant)) < FEWEST_ROWS:
            raise Undefined(f"it needs at least {FEWEST_ROWS} rows, and there are {rows}")
        unshuffled = "whole" if variant == "shuffled" else variant
        x, y = self._layer(request, request.a, unshuffled), self._layer(request, request.b, variant)
        measure = request.choice.measure
        try:
            options = request.choice.values_for(measure.function)
            value: float = measure(*((y, x) if swapped else (x, y)), **options)
            return value
        except BadRow as bad:
            raise Undefined(
                f"row {self._ids[self._which(variant)[bad.row]]} {bad.problem}"
            ) from None

    def _which(self, variant: Variant) -> np.ndarray:
        if variant == "shuffled":
            return stream("shuffled sample", self._seed).permutation(len(self._ids))
        return np.flatnonzero(self._blocks != (-1 if variant == "whole" else variant))

    def _layer(self, request: Request, side: Side, variant: Variant) -> Any:
        """What the measure is given for one side. The latest are kept, as memory allows."""
        prepare = request.choice.measure.prepare
        options = request.choice.values_for(prepare) if prepare else {}
        key = (side, variant, prepare, repr(options))
        if key not in self._prepared:
            which = self._which(variant)
            rows = self._values[side][which]
            rows.flags.writeable = False
            try:
                self._prepared[key] = prepared(
                    request.choice,
                    rows,
                    self._ids[which],
                    self._blocks[which],
                    self._tables.get(side),
                )
            except BadRow as bad:
                raise Undefined(
                    f"row {self._ids[which[bad.row]]} of {side} {bad.problem}"
                ) from None
            except Undefined as reason:
                raise Undefined(f"in {side}, {reason}") from None
            while (
                len(self._prepared) > 1
                and _size(tuple(self._prepared.values())) > self._cache_bytes
            ):
                self._prepared.popitem(last=False)
        self._prepared.move_to_end(key)
        return self._prepared[key]


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
