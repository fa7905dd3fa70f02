"""What HSIC needs of each row and each group, besides ⟨K, L⟩ over all the pairs of rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinlens.lens.engine.activations import chunk_rows
from twinlens.lens.engine.budget import unwatched
from twinlens.lens.engine.cka_products import Family, by_cheaper_route
from twinlens.lens.row_index import RowIndex, runs
from twinlens.lens.stats import hsic
from twinlens.lens.stats.devices import Array, to_host

_SMALL_GROUP = 200
"""The kernels of groups up to this size are made many at a time."""
_BYTES_A_ROW = 1000
"""Of one layer's sums for every variant, or its kernel within a small group."""


def by_size(rows: RowIndex, most: int) -> Iterator[tuple[RowIndex, int]]:
    """Whole groups of one size, with that size: up to so many rows, or one larger group."""
    if rows.groups is rows.ids:
        yield from ((chunk, 1) for chunk in rows.chunks(most))
        return
    sizes = np.bincount(rows.groups)[rows.groups]
    order = np.lexsort((rows.groups, sizes))
    for size, run in runs(sizes[order]):
        step = size * max(1, most // size)
        for start in range(run.start, run.stop, step):
            yield rows[order[start : min(start + step, run.stop)]], size


def group_terms(
    family: Family, rows: RowIndex, blocks: int, *, within: bool
) -> tuple[hsic.RowSums, np.ndarray]:
    """The kernels' row sums; and if asked, the part of ⟨K, L⟩ from pairs of rows in one group."""
    xp, count = family.device.xp, len(family.layers)
    most = min(family.chunk_rows, chunk_rows(min(2**25, family.room / 8), _BYTES_A_ROW * count))
    counts, totals = _totals(family, rows, blocks, most)
    row_sums, inside = hsic.RowSums(counts, xp.float64), np.zeros((1 + blocks, count, count))

    def read(some: RowIndex, groups: int) -> list[Array]:
        return [
            xp.reshape(layer(some.ids), (groups, len(some) // groups, -1))
            for layer in family.layers
        ]

    def sums_of(layers: Sequence[Array], group_sums: Sequence[Array]) -> tuple[Array, Array]:
        flat = (xp.reshape(x, (-1, x.shape[2])) for x in layers)
        everyone = xp.stack([total @ x.T for total, x in zip(totals, flat, strict=True)], axis=1)
        own = xp.stack([xp.vecdot(x, s) for x, s in zip(layers, group_sums, strict=True)])
        return xp.reshape(everyone, (1 + blocks, *own.shape)), own

    for stack, size in by_size(rows, most):
        kept = _kept(stack.blocks[::size], blocks)
        if size <= most:
            layers = read(stack, len(stack) // size)
            row_sums.add([sums_of(layers, list(map(_sum_of_rows, layers)))], kept, size)
        else:
            parts = ([_sum_of_rows(x) for x in read(some, 1)] for some in stack.chunks(most))
            whole = [sum(own) for own in zip(*parts, strict=True)]
            row_sums.add((sums_of(read(some, 1), whole) for some in stack.chunks(most)), kept, size)
        if within and size <= min(_SMALL_GROUP, most):
            inside += np.tensordot(kept, to_host(hsic.kernel_products(layers)).astype(float), 1)
        elif within:
            for number, group in enumerate(stack.in_one_block().chunks(size)):
                own = by_cheaper_route(family, group, 0, unwatched).whole
                inside += kept[:, number, None, None] * own
    return row_sums, inside


def _kept(blocks_of: np.ndarray, blocks: int) -> np.ndarray:
    """Variants × rows, or variants × groups."""
    return np.asarray(blocks_of != np.arange(-1, blocks)[:, None])


def _totals(
    family: Family, rows: RowIndex, blocks: int, most: int
) -> tuple[np.ndarray, list[Array]]:
    """How many rows each variant keeps, and each layer's sum of them."""
    xp, counts = family.device.xp, np.zeros(1 + blocks)
    totals: list[Array] = [0] * len(family.layers)
    for chunk in rows.chunks(most):
        kept = _kept(chunk.blocks, blocks)
        counts += kept.sum(axis=1)
        mask = xp.astype(family.device.put(kept), family.dtype)
        for number, layer in enumerate(family.layers):
            totals[number] += xp.astype(mask @ layer(chunk.ids), xp.float64)
    return counts, [xp.astype(total, family.dtype) for total in totals]


def _sum_of_rows(x: Array) -> Array:
    """For each group. As a product, which is the quicker."""
    return x if x.shape[1] == 1 else hsic.like(x, np.ones((1, x.shape[1]))) @ x
