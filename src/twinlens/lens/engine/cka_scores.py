"""Scoring CKA, for whole families of pairs at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from twinlens.lens.components import Side
from twinlens.lens.engine import cka_products
from twinlens.lens.engine.activations import FEWEST_CHUNK_ROWS, FLOAT_BYTES, Activations
from twinlens.lens.engine.budget import Progress, part_of, unwatched
from twinlens.lens.engine.cka_groups import by_size, group_terms
from twinlens.lens.engine.cka_products import Family, Products
from twinlens.lens.engine.collected_kind import (
    Cell,
    Collected,
    CollectedKind,
    InAnyOrder,
    Level,
    Scores,
)
from twinlens.lens.engine.scores import Score
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.row_index import RowIndex
from twinlens.lens.stats import hsic, jackknife
from twinlens.lens.stats.devices import HOST, Array, to_host
from twinlens.lens.stats.triangles import pair_places

_LAYERS_A_SIDE = 64
_WORTH_FLOAT32, _MOST_ROWS_IN_FLOAT32 = 10**6, 10**7
"""A family with fewer values than the first is quick in float64."""
_MOST_CANCELLED = 100
"""Float32 products err by about 1e-8 of their sum, so 1/100 of it is still good to 1e-6."""
_ROUNDING = 1e-13
_PAIRS_AT_ONCE = 2**14


class Tables(NamedTuple):
    """HSIC, as variants × layers × layers: on all the rows, and then without each block."""

    biased: np.ndarray
    unbiased: np.ndarray | None
    cancelled: float
    """How many times smaller a layer's own HSIC is than the sums that it was taken from."""

    def of(self, request: Request) -> np.ndarray:
        table = self.unbiased if _is_unbiased(request) else self.biased
        assert table is not None
        return table


def _is_unbiased(request: Request) -> bool:
    return request.choice.measure.shortcuts.unbiased


class KernelKind(CollectedKind):
    name = "kernels"
    covers_at_chance = True

    def fill(self, scores: Scores, collected: Collected, progress: Progress) -> None:
        layers, families = collected.layers, _families(scores, collected)
        for number, (sides, requests) in enumerate(families):
            blocks = max(len(scores[request][0].blocks) for request in requests)
            rows = layers.rows if blocks else layers.rows.in_one_block()
            unbiased, report = (
                any(map(_is_unbiased, requests)),
                part_of(progress, number, len(families)),
            )
            tables = collected.worked_out.get(frozenset(requests))
            # Those were centred on the mean of all the rows, from which a level may lie far.
            ready = tables is not None and _float32_was_enough(tables, layers, sides)
            for single in () if ready else _precisions(layers, sides):
                family = _family(layers, sides, requests, collected.room, single=single)
                if _shares_work(family, requests, collected, blocks, len(families)):
                    tables, *own = _with_levels(
                        family, rows, collected.levels, blocks, report, unbiased=unbiased
                    )
                    for level, its_tables in zip(collected.levels, own, strict=True):
                        level.worked_out[frozenset(requests)] = its_tables
                else:
                    tables = hsic_tables(family, rows, blocks, report, unbiased=unbiased)
                if _float32_was_enough(tables, layers, sides):
                    break
            assert tables is not None
            _fill({request: scores[request][0] for request in requests}, sides, tables, layers)

    def least_bytes(
        self, request: Request, widths: Mapping[Side, int], rows: int, sample: int
    ) -> int:
        return _least_bytes(widths[request.a] + widths[request.b], rows)

    def in_any_order(self, cells: Sequence[Cell], tested: Activations, room: int) -> InAnyOrder:
        """Through the kernels themselves, if they fit and that is less work."""
        requests, rows = [request for request, _ in cells], tested.rows.in_one_block()
        firsts, seconds = (list(dict.fromkeys(getattr(r, side) for r in requests)) for side in "ab")
        a = np.array([firsts.index(request.a) for request in requests])
        b = np.array([seconds.index(request.b) for request in requests]) + len(firsts)
        family = _family(tested, [*firsts, *seconds], [], room, single=False)
        family.wanted[a, b] = family.wanted[b, a] = True
        unbiased, measure = _is_unbiased(requests[0]), requests[0].choice.measure

        def by_products(order: np.ndarray) -> np.ndarray:
            ours, theirs = family.layers[: len(firsts)], family.layers[len(firsts) :]
            place_of = np.zeros(rows.ids.max() + 1, np.int64)
            place_of[rows.ids] = rows.ids[order]
            moved = [partial(lambda layer, ids: layer(place_of[ids]), layer) for layer in theirs]
            both = replace(family, layers=[*ours, *moved])
            tables = hsic_tables(both, rows, 0, unwatched, unbiased=unbiased)
            return np.asarray(tables.of(requests[0])[0])

        own = by_products(np.arange(len(rows))).diagonal()
        # Roughly: a pair of rows costs 100 products to find, and 10 to fetch for each layer.
        of_kernels = len(rows) * (100 + 10 * len(seconds) + len(firsts) * len(seconds))
        of_features = sum(
            tested.widths[request.a] * tested.widths[request.b] for request in requests
        )
        table = by_products
        # Each is kept as a triangle of float32, and made through three squares of float64.
        if of_kernels < of_features and max(2 * len(own), 26) * len(rows) ** 2 < room:
            table = _ReorderedKernels(family, len(firsts), rows, own, unbiased=unbiased)

        def scores(order: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore", divide="ignore"):
                return np.asarray(measure(hsic.Hsic(table(order)[a, b], own[a], own[b])))

        return scores


KERNELS = KernelKind()


def hsic_tables(
    family: Family, rows: RowIndex, blocks: int, progress: Progress, *, unbiased: bool
) -> Tables:
    products = cka_products.by_cheaper_route(family, rows, blocks, progress)
    if not blocks and not unbiased:  # the layers are centred already
        return Tables(products.whole, None, 1)
    return _centred(family, rows, blocks, products, unbiased=unbiased)


def _shares_work(
    family: Family, requests: Sequence[Request], collected: Collected, blocks: int, families: int
) -> bool:
    """Whether the whole is best made from its levels, and their tables have room to wait."""
    sizes = [len(level.rows) for level in collected.levels]
    waiting = families * len(sizes) * 2 * (1 + blocks) * family.wanted.size * FLOAT_BYTES
    if not sizes or waiting > collected.room / 8 or not all(x.broken_down for x in requests):
        return False
    rest = len(collected.layers.rows) - sum(sizes)
    return cka_products.cheaper_from_parts(family, [*sizes, rest] if rest else sizes, blocks)


def _with_levels(
    family: Family,
    rows: RowIndex,
    levels: Sequence[Level],
    blocks: int,
    progress: Progress,
    *,
    unbiased: bool,
) -> list[Tables]:
    """The tables of all the rows and then of each level, for one product of each row."""
    parts = [level.rows if blocks else level.rows.in_one_block() for level in levels]
    rest = rows[~np.isin(rows.ids, np.concatenate([part.ids for part in parts]))]
    *own, whole = cka_products.from_parts(
        family, [*parts, rest] if len(rest) else parts, blocks, progress
    )
    found = [(rows, whole), *zip(parts, own, strict=False)]
    return [_centred(family, some, blocks, products, unbiased=unbiased) for some, products in found]


def _centred(
    family: Family, rows: RowIndex, blocks: int, products: Products, *, unbiased: bool
) -> Tables:
    whole, between = products
    sums, within = group_terms(family, rows, blocks, within=unbiased and between is None)
    put = family.device.put
    found = [(whole, to_host(sums.biased(put(whole))))]
    if unbiased:
        rounded = whole if between is None else between
        found.append((rounded, to_host(sums.unbiased(put(rounded - within)))))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = [np.abs(_own(before)[0] / _own(after)).max() for before, after in found]
    return Tables(found[0][1], found[1][1] if unbiased else None, np.max(ratios))


def _least_bytes(features: int, rows: int = FEWEST_CHUNK_ROWS) -> int:
    return (min(rows, FEWEST_CHUNK_ROWS) + 2 * jackknife.BLOCKS) * features * FLOAT_BYTES


def _own(table: np.ndarray) -> np.ndarray:
    """Variants × layers."""
    return table.diagonal(axis1=1, axis2=2)


def _families(
    requests: Iterable[Request], collected: Collected
) -> list[tuple[list[Side], list[Request]]]:
    """Each with its layers, of which those that are paired lie side by side."""
    requests = list(requests)
    sides = sides_of(requests)
    by_name = all(request.a.component == request.b.component for request in requests)
    sides.sort(key=lambda side: side.component if by_name else side.subject)
    # Each takes a share of a part: by count, or by what it needs in hand if that is more.
    in_hand = np.array([_least_bytes(collected.layers.widths[side]) for side in sides])
    shares = np.maximum(1 / _LAYERS_A_SIDE, 2 * in_hand / max(1, collected.room))
    part = dict(zip(sides, (shares.cumsum() - shares).astype(int).tolist(), strict=True))
    families: dict[frozenset[int], list[Request]] = defaultdict(list)
    for request in requests:
        families[frozenset([part[request.a], part[request.b]])].append(request)
    order = {side: number for number, side in enumerate(sides)}
    return [(sorted(sides_of(own), key=order.__getitem__), own) for own in families.values()]


def _family(
    layers: Activations,
    sides: Sequence[Side],
    requests: Iterable[Request],
    room: int,
    *,
    single: bool,
) -> Family:
    device = layers.device
    dtype = device.xp.float32 if single else device.xp.float64

    def centred(side: Side, mean: Array, ids: np.ndarray) -> Array:
        x = device.xp.astype(layers.readers[side](ids), dtype, copy=False)
        x -= mean
        return x

    means = [device.xp.astype(device.put(layers.summaries[side].mean), dtype) for side in sides]
    place, wanted = (
        {side: number for number, side in enumerate(sides)},
        np.eye(len(sides), dtype=bool),
    )
    for request in requests:
        wanted[place[request.a], place[request.b]] = wanted[place[request.b], place[request.a]] = (
            True
        )
    readers = [partial(centred, side, mean) for side, mean in zip(sides, means, strict=True)]
    widths = [layers.widths[side] for side in sides]
    return Family(readers, widths, wanted, device, dtype, room)


def _precisions(layers: Activations, sides: Sequence[Side]) -> list[bool]:
    """Whether each attempt is in float32, which takes half the time. A device may round it more."""
    rows, summaries = len(layers.rows), [layers.summaries[side] for side in sides]
    worth = rows * sum(layers.widths[side] for side in sides) > _WORTH_FLOAT32
    suits = all(
        np.can_cast(each.dtype, np.float32)
        and each.variance / rows > 1e-10
        and each.variance < 1e15  # whose square, times the rows, is within float32
        and np.vdot(each.mean, each.mean) < 1e6 * each.variance / rows  # or it cannot be centred
        for each in summaries
    )
    single = worth and suits and layers.device == HOST and rows < _MOST_ROWS_IN_FLOAT32
    return [True, False] if single else [False]


def _float32_was_enough(tables: Tables, layers: Activations, sides: Sequence[Side]) -> bool:
    """It is not where most of a sum cancels, as when one huge row is left out."""
    farthest = np.array([layers.summaries[side].farthest for side in sides])
    least = _own(tables.biased if tables.unbiased is None else tables.unbiased).min(axis=0)
    return bool(tables.cancelled < _MOST_CANCELLED and (farthest**2 < 4 * least).all())


def _fill(
    scores: Mapping[Request, Score], sides: Sequence[Side], tables: Tables, layers: Activations
) -> None:
    """A floor is the mean over every shuffle of the rows, which has a closed form."""
    place, rows = {side: number for number, side in enumerate(sides)}, len(layers.rows)
    variances = np.array([layers.summaries[side].variance for side in sides])
    blocks = len(tables.biased) - 1
    sizes = np.bincount(layers.rows.blocks, minlength=blocks).tolist()
    by_measure: dict[object, list[Request]] = defaultdict(list)
    for request in scores:
        by_measure[request.choice.measure].append(request)
    for requests in by_measure.values():
        table, unbiased = tables.of(requests[0]), _is_unbiased(requests[0])
        a, b = (np.array([place[getattr(each, side)] for each in requests]) for side in "ab")
        own = np.where(_own(table) > _ROUNDING * variances**2, _own(table), np.nan)
        shuffled = 0 * variances[a] if unbiased else variances[a] * variances[b] / (rows - 1)
        measure = requests[0].choice.measure
        values = measure(hsic.Hsic(table[:, a, b], own[:, a], own[:, b]))
        floors = measure(hsic.Hsic(shuffled, own[0, a], own[0, b]))
        values = np.clip(values, *measure.range).T.tolist()
        for request, (value, *left_out), floor in zip(
            requests, values, floors.tolist(), strict=True
        ):
            score = scores[request]
            score.rows = rows
            if unbiased and layers.rows.group_count < hsic.FEWEST_GROUPS:
                units = "rows" if layers.rows.group_count == rows else "independent groups of rows"
                score.fail(f"it needs at least 4 {units}, and there are {layers.rows.group_count}")
            elif np.isnan(value):
                score.fail(_why_undefined(request, own[:1, place[request.a]]))
            else:
                score.values["whole"] = value
                if request.floor:
                    score.values["shuffled"] = min(floor, 1)
                if score.blocks and np.isnan(sum(left_out)):
                    score.reasons[0] = _why_undefined(request, own[:, place[request.a]])
                elif score.blocks:
                    score.values.update(enumerate(left_out))
                    score.rows_left_out = sizes


def _why_undefined(request: Request, of_first: np.ndarray) -> str:
    side = request.a if np.isnan(of_first).any() else request.b
    if _is_unbiased(request):
        return f"{side} has no structure beyond its single rows or groups"
    return f"{side} is constant"


class _ReorderedKernels:
    """All the layers' kernels side by side, so that an order costs one gather and one product.

    Whole groups of one size change places, so no order changes which pairs share a group.
    """

    def __init__(
        self, family: Family, firsts: int, rows: RowIndex, own: np.ndarray, *, unbiased: bool
    ) -> None:
        count, self._firsts, self._rows, self._unbiased = len(rows), firsts, rows, unbiased
        self._scale = np.sqrt(np.abs(own))
        dropped = (rows.groups[:, None] == rows.groups) & unbiased
        self._ours, self._theirs = (
            np.empty((count * (count + 1) // 2, layers), np.float32)
            for layers in (firsts, len(own) - firsts)
        )
        columns = [*self._ours.T, *self._theirs.T]
        self._in_group = np.empty((len(own), count))
        for number, layer in enumerate(family.layers):
            kernel = hsic.gram(layer(rows.ids))
            self._in_group[number] = kernel.sum(axis=1, where=dropped)
            kernel = np.where(dropped, 0, kernel / self._scale[number])
            pairs = np.sqrt(2) * kernel[~np.tri(count, dtype=bool)]
            columns[number][:] = np.concatenate([pairs, kernel.diagonal()])

    def __call__(self, order: np.ndarray) -> np.ndarray:
        """HSIC as layers × layers, of which only the first against the others is filled in."""
        firsts, count = self._firsts, len(order)
        places = np.concatenate([pair_places(order), len(self._ours) - count + order])
        table = np.zeros((len(self._scale),) * 2)
        for start in range(0, len(places), _PAIRS_AT_ONCE):
            some = slice(start, start + _PAIRS_AT_ONCE)
            table[:firsts, firsts:] += self._ours[some].T @ self._theirs.take(places[some], axis=0)
        table *= np.outer(self._scale, self._scale)
        if not self._unbiased:
            return table
        moved = np.concatenate([self._in_group[:firsts], self._in_group[firsts:, order]])
        sums, by_place = (
            hsic.RowSums(np.array([count]), np.float64),
            replace(self._rows, ids=np.arange(count)),
        )
        for stack, size in by_size(by_place, count):
            own = moved[:, stack.ids].reshape(len(moved), -1, size)
            sums.add([(np.zeros_like(own)[None], own)], np.ones((1, own.shape[1]), bool), size)
        return np.asarray(sums.unbiased(table[None])[0])
