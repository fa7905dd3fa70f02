"""Scoring from moments. Each layer's own are summed once, however many pairs it is in."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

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
)
from twinlens.lens.engine.reading import Chunk
from twinlens.lens.engine.reordering import by_moments
from twinlens.lens.engine.snapshots import State, nest, part
from twinlens.lens.kind import Kind
from twinlens.lens.requests import Request, by_kind, sides_of
from twinlens.lens.stats import device_views, views
from twinlens.lens.stats.devices import Array, to_host
from twinlens.lens.stats.moments import Frame, Layer, Pair, View, rounding_in
from twinlens.lens.subjects import Side

_FLOAT32_FROM_WIDTH = 384


class Seen(NamedTuple):
    """A side in one view."""

    side: Side
    view: View


class Product(NamedTuple):
    """One running sum: xᵀy, or the same with y's rows shuffled."""

    x: Seen
    y: Seen
    shuffled: bool = False


def product(request: Request, view: View, sizes: Sizes) -> Product:
    x, y = (
        Seen(side, views.resolve(view, sizes.widths[side], sizes.rows))
        for side in (request.a, request.b)
    )
    return Product(x, y)


def products(request: Request, sizes: Sizes) -> dict[Product, bool]:
    """The sums that a request needs, and whether it needs each by block."""
    needed: dict[Product, bool] = {}
    for view in request.choice.measure.views:
        x, y, _ = product(request, view, sizes)
        needed |= dict.fromkeys([Product(x, x), Product(y, y), Product(x, y)], request.interval)
        if request.floor:
            needed[Product(x, y, shuffled=True)] = False
    return needed


def runs(blocks: Int[np.ndarray, " row"], kept: range) -> Iterator[tuple[int, slice]]:
    """Split sorted rows into each kept block's and the rest, each with its place in a tally."""
    edges = np.searchsorted(blocks, range(kept.start, kept.stop + 1)).tolist() if kept else [0]
    places = [len(kept), *range(len(kept)), len(kept)]
    for place, (start, stop) in zip(places, pairwise([0, *edges, len(blocks)]), strict=True):
        if start < stop:
            yield place, slice(start, stop)


class Tally:
    """A sum over rows, with the share of each kept block set apart so that it can be taken out.

    Amounts from a device are added up there, and each part is fetched when it is first read.
    """

    def __init__(self, kept: range) -> None:
        self.kept = kept
        self._parts: dict[int, Array] = {}

    def add(self, place: int, amount: Array) -> None:
        if place in self._parts:
            self._parts[place] += amount
        elif isinstance(amount, np.ndarray):
            self._parts[place] = amount.astype(np.float64, copy=False)
        else:
            self._parts[place] = amount

    def _part(self, place: int) -> np.ndarray:
        self._parts[place] = fetched = to_host(self._parts[place])
        if fetched.dtype != np.float64:
            raise RuntimeError(f"The device gave sums in {fetched.dtype}, and not in float64.")
        return fetched

    @cached_property
    def whole(self) -> np.ndarray:
        """The total. Read it only once every row has been added."""
        return reduce(np.add, map(self._part, sorted(self._parts)))

    def state(self) -> State:
        return {str(place): amount for place, amount in self._parts.items()}

    def restore(self, state: State) -> None:
        self._parts = {int(place): amount.copy() for place, amount in state.items()}

    def restart(self, kept: range) -> None:
        """Keep the total, and make room for the shares of other blocks."""
        total = self.whole
        self.kept, self._parts = kept, {}
        self.whole = total

    def on(self, variant: Variant) -> np.ndarray:
        if isinstance(variant, int):
            place = self.kept.index(variant)
            return np.asarray(self.whole - (self._part(place) if place in self._parts else 0))
        return self.whole


class MomentKind(StreamedKind):
    name = "moments"

    def scorer(self, work: Pass, sizes: Sizes, blocks: range, seed: int) -> Scorer:
        return MomentScorer(work, sizes, blocks)

    def costs(self, request: Request, sizes: Sizes, blocks: int) -> Iterator[tuple[Hashable, int]]:
        for needed, by_block in products(request, sizes).items():
            x, y = (views.coordinates(v, sizes.widths[side], sizes.rows) for side, v in needed[:2])
            copies = 4 if needed.x == needed.y else 1  # a layer's own has three decompositions
            if by_block and blocks > 1:
                copies += blocks + 1
            elif by_block and not request.floor:  # or it takes the place of the shuffled sum
                copies += 1
            yield needed, copies * x * y * FLOAT_BYTES
            yield "workspace", 8 * x * y * FLOAT_BYTES

    def needs_all_rows(self, requests: Sequence[Request], sizes: Sizes) -> bool:
        return any(views.is_wide(sizes.widths[side], sizes.rows) for side in sides_of(requests))

    def in_any_order(self, cells: Sequence[Cell], held: Held) -> InAnyOrder:
        return by_moments(cells, held)

    def keeps_to_geometry(self, request: Request) -> bool:
        return set(request.choice.measure.views) <= {"geometry", "directions"}

    def bears_float32(self, passes: Sequence[Pass], sizes: Sizes) -> set[Side]:
        """Large layers whose measures all invert nothing. Float32 products, added up in float64,
        move those by a few millionths at most and take half the time. Subtracting one pass's sums
        from another's could lose more."""
        large, delicate = set(), set()
        for work in passes:
            for request in by_kind(work.requests, Kind).get(self, ()):
                sides = {request.a, request.b}
                large |= {side for side in sides if sizes.widths[side] >= _FLOAT32_FROM_WIDTH}
                subtracted = request.interval and work.blocks < sizes.blocks
                if not request.choice.measure.shortcuts.bears_float32 or subtracted:
                    delicate |= sides
        return large - delicate


MOMENTS = MomentKind()


class MomentScorer(Scorer):
    def __init__(self, work: Pass, sizes: Sizes, kept: range) -> None:
        self._sizes = sizes
        if work.blocks < len(kept):
            self.postponed, kept = [each for each in work.requests if each.interval], range(0)
        needs = [item for request in work.requests for item in products(request, sizes).items()]
        self._by_block = {needed for needed, by_block in needs if by_block}
        self._tallies = {
            key: Tally(kept if key in self._by_block else range(0)) for key, _ in needs
        }
        self._totals_known = False
        self._frames: dict[Seen, Frame] = {}
        self._layers: dict[Seen, Layer] = {}
        self._pairs: dict[Product, Pair] = {}
        self._at: tuple[Variant, Side, Side] | None = None

    def add(self, chunk: Chunk) -> None:
        with chunk.device.in_float64() if chunk.device else nullcontext():
            self._add(chunk)

    def _project(self, seen: Seen, chunk: Chunk) -> tuple[Array, Frame]:
        z, shift = chunk.shifted[seen.side], chunk.shifts[seen.side]
        if chunk.device:
            return device_views.project(seen.view, z, shift, chunk.device)
        return views.project(seen.view, z, shift, wide=views.is_wide(len(shift), self._sizes.rows))

    def _add(self, chunk: Chunk) -> None:
        z = {}
        for seen in dict.fromkeys(needed.x for needed in self._tallies):
            z[seen], self._frames[seen] = self._project(seen, chunk)
        split = {
            kept: list(runs(chunk.blocks, kept))
            for kept in {t.kept for t in self._tallies.values()}
        }
        for (x, y, shuffled), tally in self._tallies.items():
            left, right = z[x], z[y]
            if shuffled and chunk.device:
                right = chunk.device.take(right, chunk.shuffle)
            elif shuffled:
                right = right[chunk.shuffle]
            for place, run in split[tally.kept]:
                if place < len(tally.kept) or not self._totals_known:
                    tally.add(place, left[run, :].T @ right[run, :])

    def state(self) -> State:
        return nest(dict(enumerate(tally.state() for tally in self._tallies.values())))

    def restore(self, state: State) -> None:
        for number, tally in enumerate(self._tallies.values()):
            tally.restore(part(state, number))

    def restart(self, kept: range) -> None:
        """Get ready for another pass, for these blocks' shares of the sums that intervals need."""
        self._totals_known = True
        self._tallies = {
            key: tally for key, tally in self._tallies.items() if key in self._by_block
        }
        for tally in self._tallies.values():
            tally.restart(kept)
        self._layers.clear()
        self._pairs.clear()

    def rows(self, request: Request, variant: Variant) -> int:
        x = product(request, request.choice.measure.views[0], self._sizes).x
        self._move_to(request, variant)
        return self._layer(x, variant).n

    def score(self, request: Request, variant: Variant, swapped: bool) -> float:
        self._move_to(request, variant)
        measure = request.choice.measure
        moments = {view: self._pair(request, view, variant) for view in measure.views}
        if swapped:
            moments = {view: pair.swapped() for view, pair in moments.items()}
        return float(measure(moments, **request.choice.values))

    def _move_to(self, request: Request, variant: Variant) -> None:
        """Forget the decompositions that the work ahead cannot use."""
        if self._at != (variant, request.a, request.b):
            self._pairs.clear()
        if isinstance(variant, int) and self._at and self._at[0] != variant:
            self._layers.clear()
        self._at = (variant, request.a, request.b)

    def _pair(self, request: Request, view: View, variant: Variant) -> Pair:
        x, y, _ = product(request, view, self._sizes)
        needed = Product(x, y, shuffled=variant == "shuffled")
        if needed not in self._pairs:
            sums = self._tallies[needed].on(variant)
            self._pairs[needed] = Pair(self._layer(x, variant), self._layer(y, variant), sums)
        return self._pairs[needed]

    def _layer(self, seen: Seen, variant: Variant) -> Layer:
        if seen not in self._layers:
            tally = self._tallies[Product(seen, seen)]
            noise = rounding_in(tally.whole)
            self._layers[seen] = Layer(str(seen.side), tally.on(variant), self._frames[seen], noise)
        return self._layers[seen]
