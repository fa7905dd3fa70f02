"""⟨K, L⟩ for a whole family of layers, on all the rows and without each block of them.

With K = XXᵀ and L = YYᵀ, the part from blocks b and c is ⟨K_bc, L_bc⟩ = ⟨X_bᵀY_b, X_cᵀY_c⟩. The two
sides of that are two routes. By rows costs rows² × features for each layer, however many pairs
there are. By features costs rows × features² for each pair. Neither keeps more than a table.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np

from twinlens.lens.engine.activations import chunk_rows
from twinlens.lens.engine.budget import Progress, part_of
from twinlens.lens.engine.store import Reader
from twinlens.lens.row_index import RowIndex, runs
from twinlens.lens.stats import hsic
from twinlens.lens.stats.devices import Array, Device, to_host

_PANEL, _JOINED_PANEL = 1024, 384
"""The features multiplied at a time: of one wide layer, and of narrow ones side by side."""


@dataclass(frozen=True)
class Family:
    """Layers whose pairs are scored together."""

    layers: Sequence[Reader]
    """Each gives its rows centred."""
    widths: Sequence[int]
    wanted: np.ndarray
    """Layers × layers, and symmetric. The results for other pairs mean nothing."""
    device: Device
    dtype: Any
    room: int

    @property
    def itemsize(self) -> int:
        return int(self.device.xp.finfo(self.dtype).bits) // 8

    @cached_property
    def chunk_rows(self) -> int:
        """So many rows of every layer can be in hand."""
        return chunk_rows(self.room / 2, self.itemsize * sum(self.widths))


class Products(NamedTuple):
    """Each is variants × layers × layers: all the rows, and then all but each block."""

    whole: np.ndarray
    between: np.ndarray | None
    """Over the pairs of rows from different groups, if the route gives that for nothing."""


def _costs(family: Family, rows: int, blocks: int) -> tuple[float, float]:
    """By rows and by features, in floating-point operations, with what moving results is worth."""
    widths, count = np.array(family.widths, float), len(family.widths)
    of_rows = rows**2 * (widths.sum() + 60 * count + count**2)
    return of_rows, widths @ family.wanted @ widths * (rows + 100 * blocks)


def by_cheaper_route(family: Family, rows: RowIndex, blocks: int, progress: Progress) -> Products:
    of_rows, of_features = _costs(family, len(rows), blocks)
    return (by_rows if of_rows < of_features else by_features)(family, rows, blocks, progress)


def cheaper_from_parts(family: Family, sizes: Sequence[int], blocks: int) -> bool:
    """Whether `from_parts` costs less than taking the whole and each part by its own route."""
    apart = sum(min(_costs(family, rows, blocks)) for rows in (*sizes, sum(sizes)))
    return sum(_costs(family, rows, blocks)[1] for rows in (*sizes, 0)) < apart


def by_rows(family: Family, rows: RowIndex, blocks: int, progress: Progress) -> Products:
    xp, count = family.device.xp, len(family.layers)
    rows = rows[np.lexsort((rows.groups, rows.blocks))]
    most = math.isqrt(min(2**23, family.room // 32) // count)
    tiles = list(rows.chunks(min(max(32, most), family.chunk_rows)))
    # The first variant's is the total, and each other's is what it loses of that.
    whole, within = np.zeros((2, 1 + max(1, blocks), count, count))
    for i, ours in enumerate(tiles):
        left = [layer(ours.ids) for layer in family.layers]
        for theirs in tiles[i:]:
            right = left if theirs is ours else (layer(theirs.ids) for layer in family.layers)
            kernels = xp.stack([x @ y.T for x, y in zip(left, right, strict=True)])
            for (b, p), (c, q) in product(runs(ours.blocks), runs(theirs.blocks)):
                if b > c:
                    continue
                mirrored = 1 if theirs is ours and b == c else 2
                piece = xp.reshape(xp.astype(kernels[:, p, q], xp.float64), (count, -1))
                whole[list({0, 1 + b, 1 + c})] += mirrored * to_host(hsic.gram(piece))
                if b == c:
                    same = np.flatnonzero(ours.groups[p, None] == theirs.groups[q])
                    piece = xp.take(piece, family.device.put(same), axis=1)
                    within[[0, 1 + b]] += mirrored * to_host(hsic.gram(piece))
        progress(1 - (1 - (i + 1) / len(tiles)) ** 2)
    return Products(_variants(whole, blocks), _variants(whole - within, blocks))


def _variants(parts: np.ndarray, blocks: int) -> np.ndarray:
    return np.concatenate([parts[:1], parts[0] - parts[1 : 1 + blocks]])


@dataclass(frozen=True, eq=False)
class Panel:
    """Some layers side by side, each with some of its features. Kernels add up over panels."""

    layers: list[int]
    features: list[slice]

    @cached_property
    def widths(self) -> np.ndarray:
        return np.array([part.stop - part.start for part in self.features])


def _panels(family: Family, most: int) -> list[Panel]:
    """Narrow layers are joined if they are paired, or have a partner in common."""
    panels: list[Panel] = []
    spare = 0
    for layer, width in enumerate(family.widths):
        if width <= spare and (family.wanted[layer] & family.wanted[panels[-1].layers]).any():
            panels[-1].layers.append(layer)
            panels[-1].features.append(slice(0, width))
            spare -= width
        else:
            step = math.ceil(width / math.ceil(width / most))
            starts = range(0, width, step)
            panels += [Panel([layer], [slice(at, min(at + step, width))]) for at in starts]
            spare = min(most, _JOINED_PANEL) - width
    return panels


def by_features(family: Family, rows: RowIndex, blocks: int, progress: Progress) -> Products:
    table, passes = _empty_table(family, blocks), _passes(family, len(rows), blocks + 4)
    for number, pairs in enumerate(passes):
        for p, q, by_block in _crosses(family, pairs, rows, part_of(progress, number, len(passes))):
            _add_squares(table, p, q, by_block, family.device)
    return Products(_variants(table, blocks), None)


def from_parts(
    family: Family, parts: Sequence[RowIndex], blocks: int, progress: Progress
) -> list[Products]:
    """By features, for each part of the rows and then for the whole, whose XᵀY is their sum."""
    *tables, whole = (_empty_table(family, blocks) for _ in range(len(parts) + 1))
    passes = _passes(family, math.inf, 2 * blocks + 4)
    for number, pairs in enumerate(passes):
        sums: dict[tuple[Panel, Panel], dict[int, Array]] = {pair: {} for pair in pairs}
        for place, (rows, table) in enumerate(zip(parts, tables, strict=True)):
            report = part_of(progress, number * len(parts) + place, len(passes) * len(parts))
            for p, q, by_block in _crosses(family, pairs, rows, report):
                _add_squares(table, p, q, by_block, family.device)
                for block, cross in by_block.items():
                    _accumulate(sums[p, q], block, cross)
        for (p, q), by_block in sums.items():
            _add_squares(whole, p, q, by_block, family.device)
    return [Products(_variants(table, blocks), None) for table in (*tables, whole)]


def _passes(family: Family, rows: float, copies: int) -> list[list[tuple[Panel, Panel]]]:
    """A pass over the rows takes as many pairs of panels as have room for so many sums each."""
    cells = family.room // (2 * family.itemsize * copies)
    panels = _panels(family, min(_PANEL, max(16, math.isqrt(cells))))
    in_one_chunk = rows <= _rows_in_hand(family, panels)  # so no sum has to wait for another
    passes: list[list[tuple[Panel, Panel]]] = []
    spare = -1
    for p, q in combinations_with_replacement(panels, 2):
        if family.wanted[np.ix_(p.layers, q.layers)].any():
            size = 0 if in_one_chunk else p.widths.sum() * q.widths.sum()
            if size > spare:
                passes.append([])
                spare = cells
            passes[-1].append((p, q))
            spare -= size
    return passes


def _empty_table(family: Family, blocks: int) -> np.ndarray:
    return np.zeros((1 + max(1, blocks), *family.wanted.shape))


def _add_squares(
    table: np.ndarray, p: Panel, q: Panel, by_block: dict[int, Array], device: Device
) -> None:
    variants, found = zip(*_squares(by_block, p.widths, q.widths, device), strict=True)
    table[np.ix_(variants, p.layers, q.layers)] += np.array(found)
    if p is not q:
        table[np.ix_(variants, q.layers, p.layers)] += np.array(found).mT


def _accumulate(sums: dict[int, Array], block: int, cross: Array) -> None:
    if block in sums:
        sums[block] += cross
    else:
        sums[block] = cross


def _rows_in_hand(family: Family, panels: Iterable[Panel]) -> int:
    """Twice the usual chunk, since each block's part of it is multiplied alone."""
    layers = {layer for panel in panels for layer in panel.layers}
    width = sum(family.widths[layer] for layer in layers)
    return 2 * chunk_rows(family.room / 8, family.itemsize * width)


def _crosses(
    family: Family, pairs: Sequence[tuple[Panel, Panel]], rows: RowIndex, progress: Progress
) -> Iterator[tuple[Panel, Panel, dict[int, Array]]]:
    """One pass. It yields each pair of panels with its XᵀY for each block, once that is whole."""
    panels = dict.fromkeys(panel for pair in pairs for panel in pair)
    sums: dict[tuple[Panel, Panel], dict[int, Array]] = {pair: {} for pair in pairs}
    chunks = list(rows.chunks(_rows_in_hand(family, panels)))
    for number, chunk in enumerate(chunks):
        chunk = chunk[np.argsort(chunk.blocks, kind="stable")]
        joined, blocks = _read(family, panels, chunk.ids), runs(chunk.blocks)
        for done, (p, q) in enumerate(pairs, start=1):
            for block, run in blocks:
                _accumulate(sums[p, q], block, joined[p][run, :].T @ joined[q][run, :])
            if number == len(chunks) - 1:
                yield p, q, sums.pop((p, q))
            progress((number + done / len(pairs)) / len(chunks))
        joined.clear()  # before the next is read


def _read(family: Family, panels: Iterable[Panel], ids: np.ndarray) -> dict[Panel, Array]:
    read, joined = lru_cache(1)(lambda layer: family.layers[layer](ids)), {}
    for panel in panels:
        parts = [read(n)[:, own] for n, own in zip(panel.layers, panel.features, strict=True)]
        joined[panel] = parts[0] if len(parts) == 1 else family.device.xp.concat(parts, axis=1)
    return joined


def _squares(
    by_block: dict[int, Array], ours: np.ndarray, theirs: np.ndarray, device: Device
) -> Iterator[tuple[int, np.ndarray]]:
    """‖XᵀY‖² for each pair of layers in two panels, and then what it loses without each block."""
    xp, total = device.xp, reduce(operator.add, by_block.values())
    left, right = (device.put(np.repeat(np.eye(len(own)), own, axis=1)) for own in (ours, theirs))
    yield 0, to_host(left @ xp.astype(total, xp.float64) ** 2 @ right.T)
    left, right, twice = xp.astype(left, total.dtype), xp.astype(right, total.dtype), 2 * total
    for block, cross in by_block.items():
        if len(theirs) == 1:  # which needs no array as large as the cross
            by_feature = xp.vecdot(cross, twice) - xp.vecdot(cross, cross)
            yield 1 + block, to_host(left @ by_feature[:, None])
        else:
            yield 1 + block, to_host(left @ (cross * (twice - cross)) @ right.T)
