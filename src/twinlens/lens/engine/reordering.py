"""Measures on moments in many orders of the rows, with each layer decomposed once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.engine.kind import Cell, Held, InAnyOrder, or_nan
from twinlens.lens.stats import views
from twinlens.lens.stats.moments import Layer, Pair, View, rounding_in
from twinlens.lens.stats.triangles import pair_places
from twinlens.lens.subjects import Side

_PAIRS_AT_ONCE = 2**14


def by_moments(cells: Sequence[Cell], held: Held) -> InAnyOrder:
    """Through the rows' kernels if the measure has them, and that is less work."""
    choice, rows = cells[0][0].choice, len(held.ids)
    firsts, seconds = (
        list(dict.fromkeys(request[side] for request in _sides(cells))) for side in (0, 1)
    )
    products = sum(held.values[a].shape[1] * held.values[b].shape[1] for a, b in _sides(cells))
    # Roughly: a pair of rows costs 100 products to find, and 10 to fetch for each layer.
    quicker = rows * (100 + 10 * len(seconds) + len(firsts) * len(seconds)) < products
    fits = 2 * rows**2 * (len(firsts) + len(seconds)) < held.spare_bytes
    if (kernel := choice.measure.shortcuts.kernel) and quicker and fits:
        return _by_kernels(cells, held, kernel, firsts, seconds)

    @cache
    def seen(side: Side, view: View) -> tuple[np.ndarray, Layer]:
        x = held.values[side]
        shift, wide = views.typical_row(x), views.is_wide(x.shape[1], rows)
        real = views.resolve(view, x.shape[1], rows)
        z, frame = views.project(real, views.augment(x, shift), shift, wide=wide)
        return z, Layer(str(side), sums := z.T @ z, frame, rounding_in(sums))

    def scores(order: np.ndarray) -> list[float]:
        @cache
        def moved(side: Side, view: View) -> np.ndarray:
            return np.asarray(seen(side, view)[0][order])

        def score(a: Side, b: Side, swapped: int) -> float:
            moments = {}
            for view in choice.measure.views:
                (z, x), (_, y) = seen(a, view), seen(b, view)
                pair = Pair(x, y, z.T @ moved(b, view))
                moments[view] = pair.swapped() if swapped else pair
            return float(choice.measure(moments, **choice.values))

        return [or_nan(score, request.a, request.b, swapped) for request, swapped in cells]

    return scores


def _sides(cells: Sequence[Cell]) -> list[tuple[Side, Side]]:
    return [(request.a, request.b) for request, _ in cells]


def _by_kernels(
    cells: Sequence[Cell],
    held: Held,
    kernel: Callable[[np.ndarray], np.ndarray],
    firsts: list[Side],
    seconds: list[Side],
) -> InAnyOrder:
    """All the layers' kernels side by side, so that one order costs one gather and one product."""
    rows = len(held.ids)

    def stacked(sides: list[Side]) -> np.ndarray:
        kernels = np.full((rows * (rows + 1) // 2, len(sides)), np.nan, np.float32)
        for column, side in enumerate(sides):
            with suppress(Undefined):
                kernels[:, column] = kernel(held.values[side])
        return kernels

    ours, theirs = stacked(firsts), stacked(seconds)
    wanted = np.transpose([(firsts.index(a), seconds.index(b)) for a, b in _sides(cells)])

    def scores(order: np.ndarray) -> np.ndarray:
        places = np.concatenate([pair_places(order), len(theirs) - rows + order])
        total = np.zeros((len(firsts), len(seconds)))
        for start in range(0, len(places), _PAIRS_AT_ONCE):
            some = slice(start, start + _PAIRS_AT_ONCE)
            total += ours[some].T @ theirs.take(places[some], axis=0)
        return np.asarray(total[tuple(wanted)])

    return scores
