"""Scoring from moments. Each layer's own are summed once, however many pairs it is in."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np

from twinlens.lens.components import Side
from twinlens.lens.engine.activations import FEWEST_CHUNK_ROWS, FLOAT_BYTES, Activations, chunk_rows
from twinlens.lens.engine.budget import Progress, part_of
from twinlens.lens.engine.collected_kind import (
    Cell,
    Collected,
    CollectedKind,
    InAnyOrder,
    Scores,
    or_nan,
)
from twinlens.lens.engine.scores import Variant
from twinlens.lens.engine.store import Reader
from twinlens.lens.requests import Request
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats import views
from twinlens.lens.stats.devices import Array, to_host
from twinlens.lens.stats.moments import Frame, Layer, Pair, View, rounding_in


class LayerView(NamedTuple):
    side: Side
    view: View


Product = tuple[LayerView, LayerView]
Sums = dict[Product, np.ndarray]


def products_of(request: Request, widths: Mapping[Side, int], rows: int) -> dict[View, Product]:
    def seen(side: Side, view: View) -> LayerView:
        return LayerView(side, views.resolve(view, widths[side], rows))

    return {v: (seen(request.a, v), seen(request.b, v)) for v in request.choice.measure.views}


def _costs(request: Request, widths: Mapping[Side, int], rows: int) -> dict[object, int]:
    """Bytes for each thing that a request holds, under a key that is equal where they share it."""
    costs: dict[object, int] = {}
    for pair in products_of(request, widths, rows).values():
        x, y = (views.coordinates(view, widths[side], rows) for side, view in pair)
        costs[pair], costs["workspace"] = 2 * x * y, 8 * x * y
        for own, size in zip(pair, (x, y), strict=True):
            width = widths[own.side]
            in_hand = rows if views.is_wide(width, rows) else min(rows, FEWEST_CHUNK_ROWS)
            costs[own] = 6 * size**2 + 3 * in_hand * width  # its sums have three decompositions
    return {key: FLOAT_BYTES * size for key, size in costs.items()}


def _within(room: int, requests: Iterable[Request], layers: Activations) -> list[list[Request]]:
    """Runs of requests whose sums fit in memory together."""
    runs: list[list[Request]] = [[]]
    held: dict[object, int] = {}
    used = 0
    for _, own in groupby(requests, key=lambda request: (request.a, request.b)):
        pair = list(own)
        costs: dict[object, int] = {}
        for request in pair:
            costs |= _costs(request, layers.widths, len(layers.rows))
        used += sum(size for key, size in costs.items() if key not in held)
        if runs[-1] and used > room:
            runs.append([])
            held, used = {}, sum(costs.values())
        runs[-1] += pair
        held |= costs
    return runs


class MomentKind(CollectedKind):
    name = "moments"

    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        runs = _within(collected.room * 3 // 4, scores, collected.layers)
        for number, requests in enumerate(runs):
            own = {request: scores[request] for request in requests}
            _fill(own, collected, part_of(progress, number, len(runs)))

    def least_bytes(
        self, request: Request, widths: Mapping[Side, int], rows: int, sample: int
    ) -> int:
        return sum(_costs(request, widths, rows).values())

    def groups_for_an_interval(self, width: int) -> int:
        return 40 * width

    def in_any_order(self, cells: Sequence[Cell], tested: Activations, room: int) -> InAnyOrder:
        choice, rows = cells[0][0].choice, len(tested.rows)

        @cache
        def unmoved(own: LayerView) -> tuple[np.ndarray, Layer]:
            read, frame = _coordinates(tested, own)
            z = read(tested.rows.ids)
            return z, Layer(str(own.side), sums := z.T @ z, frame, rounding_in(sums))

        def scores(order: np.ndarray) -> list[float]:
            moved = cache(lambda own: unmoved(own)[0][order])

            def score(request: Request, swapped: int) -> float:
                moments = {}
                for view, (x, y) in products_of(request, tested.widths, rows).items():
                    pair = Pair(unmoved(x)[1], unmoved(y)[1], unmoved(x)[0].T @ moved(y))
                    moments[view] = pair.swapped() if swapped else pair
                return float(choice.measure(moments, **choice.values))

            return [or_nan(score, *cell) for cell in cells]

        return scores


MOMENTS = MomentKind()


def _fill(scores: Scores, collected: Collected, progress: Progress) -> None:
    """For intervals, each block's sums are subtracted from the totals. If they cannot all be kept,
    one pass makes the totals and a second takes a block at a time."""
    layers, rows = collected.layers, collected.layers.rows
    wanted = {request: products_of(request, layers.widths, len(rows)) for request in scores}
    coordinates = cache(partial(_coordinates, layers))

    def products(requests: Iterable[Request], *, with_own: bool = True) -> set[Product]:
        pairs = {pair for request in requests for pair in wanted[request].values()}
        return pairs | {(own, own) for pair in pairs for own in pair if with_own}

    in_use = {own for pair in products(scores) for own in pair}
    sizes = {own: views.coordinates(own.view, layers.widths[own.side], len(rows)) for own in in_use}
    size = chunk_rows(collected.room / 4, 2 * FLOAT_BYTES * sum(sizes.values()))
    summed = partial(_summed, lambda own: coordinates(own)[0])
    with_interval = [request for request in scores if scores[request][0].blocks]
    blocks = scores[with_interval[0]][0].blocks if with_interval else range(0)

    def sums_on(some: RowIndex, requests: Iterable[Request]) -> Sums:
        return summed(products(requests), ((chunk.ids, chunk.ids) for chunk in some.chunks(size)))

    cells = sum(sizes[x] * sizes[y] for x, y in products(scores))
    keep = FLOAT_BYTES * cells * len(blocks) < collected.room / 4
    kept = [sums_on(rows[rows.blocks == block], scores) for block in blocks if keep]
    totals = {
        pair: reduce(np.add, (own[pair] for own in kept)) for pair in products(scores) if kept
    }
    totals = totals or sums_on(rows, scores)
    progress(0.3)

    def layers_in(sums: Sums) -> Callable[[LayerView], Layer]:
        @cache
        def layer(own: LayerView) -> Layer:
            noise = rounding_in(totals[own, own])
            return Layer(str(own.side), sums[own, own], coordinates(own)[1], noise)

        return layer

    def fill(
        requests: Iterable[Request], variant: Variant, sums: Sums, layer: Callable[..., Layer]
    ) -> None:
        for _, of_one_pair in groupby(requests, key=lambda request: (request.a, request.b)):
            pair = cache(lambda x, y: Pair(layer(x), layer(y), sums[x, y]))
            for request in of_one_pair:
                moments = {view: pair(*product) for view, product in wanted[request].items()}
                for score in scores[request]:
                    count = next(iter(moments.values())).n
                    score.fill(variant, count, partial(_score, request, moments, score.swapped))

    whole = layers_in(totals)
    fill(scores, "whole", totals, whole)
    if floored := [request for request in scores if request.floor]:
        partners = layers.shuffled(size, collected.settings.seed)
        fill(floored, "shuffled", summed(products(floored, with_own=False), partners), whole)
    del whole

    for block in blocks:
        own = kept[block] if kept else sums_on(rows[rows.blocks == block], with_interval)
        for pair in own:
            own[pair] = totals[pair] - own[pair]
        fill(with_interval, block, own, layers_in(own))
        progress(0.5 + 0.5 * (block + 1) / len(blocks))


def _score(request: Request, moments: Mapping[View, Pair], swapped: bool) -> float:
    if swapped:
        moments = {view: pair.swapped() for view, pair in moments.items()}
    return float(request.choice.measure(moments, **request.choice.values))


def _summed(
    reader: Callable[[LayerView], Reader],
    products: Collection[Product],
    chunks: Iterator[tuple[np.ndarray, np.ndarray]],
) -> Sums:
    """xᵀy over chunks of rows. Each chunk has the ids for x, and those for y."""
    sums: dict[Product, Array] = {}
    for ours, theirs in chunks:
        left = cache(lambda own, ids=ours: reader(own)(ids))
        right = left if theirs is ours else cache(lambda own, ids=theirs: reader(own)(ids))
        for x, y in products:
            if (x, y) in sums:
                sums[x, y] += left(x).T @ right(y)
            else:
                sums[x, y] = left(x).T @ right(y)
    return {product: to_host(total) for product, total in sums.items()}


def _coordinates(layers: Activations, own: LayerView) -> tuple[Reader, Frame]:
    """How to read a layer in a view. One that is wider than it is long is first reduced whole."""
    (side, view), ids, device = own, layers.rows.ids, layers.device
    shift, read = layers.summaries[side].typical, layers.readers[side]
    if view == "columns":
        there = device.put(shift)
        return lambda some: views.augment(read(some), there), Frame(shift)
    if not views.is_wide(layers.widths[side], len(ids)):
        return lambda some: views.directions(read(some)), Frame(np.zeros(len(shift)))
    z, frame = views.reduced(view, layers.on_host(side, ids), shift)
    order = np.argsort(ids)
    return lambda some: device.put(z[order[np.searchsorted(ids, some, sorter=order)]]), frame
