"""Scoring from moments. Each layer's own are summed once, however many pairs it is in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinlens.comparison.chunk import Chunk, Tally, Variant, runs
from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.snapshots import State, nest, part
from twinlens.measures import views
from twinlens.measures.moments import ONE, Frame, Layer, Pair, View

_LEFT_BY_SUBTRACTION = 1e-13


class Seen(NamedTuple):
    """A side in one view."""

    side: Side
    view: View


class Product(NamedTuple):
    """One running sum: xᵀy, or the same with y's rows shuffled."""

    x: Seen
    y: Seen
    shuffled: bool = False


def product(job: Job, view: View, widths: Mapping[Side, int], rows: int) -> Product:
    x, y = (Seen(side, views.resolve(view, widths[side], rows)) for side in (job.a, job.b))
    return Product(x, y)


def products(job: Job, widths: Mapping[Side, int], rows: int) -> dict[Product, bool]:
    """The sums that a job needs, and whether it needs each by block."""
    needed: dict[Product, bool] = {}
    for view in job.choice.measure.views:
        x, y, _ = product(job, view, widths, rows)
        needed |= dict.fromkeys([Product(x, x), Product(y, y), Product(x, y)], job.interval)
        if job.floor:
            needed[Product(x, y, shuffled=True)] = False
    return needed


class MomentScorer:
    def __init__(
        self, jobs: Sequence[Job], widths: Mapping[Side, int], rows: int, kept: range
    ) -> None:
        self._widths, self._rows = widths, rows
        needs = [item for job in jobs for item in products(job, widths, rows).items()]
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
        z = {}
        for seen in dict.fromkeys(needed.x for needed in self._tallies):
            wide = views.is_wide(self._widths[seen.side], self._rows)
            z[seen], self._frames[seen] = views.project(
                seen.view, chunk.shifted[seen.side], chunk.shifts[seen.side], wide=wide
            )
        split = {
            kept: list(runs(chunk.blocks, kept))
            for kept in {t.kept for t in self._tallies.values()}
        }
        for (x, y, shuffled), tally in self._tallies.items():
            left, right = z[x], z[y][chunk.shuffle] if shuffled else z[y]
            for place, run in split[tally.kept]:
                if place < len(tally.kept) or not self._totals_known:
                    tally.add(place, left[run].T @ right[run])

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

    def rows(self, job: Job, variant: Variant) -> int:
        x = product(job, job.choice.measure.views[0], self._widths, self._rows).x
        self._move_to(job, variant)
        return self._layer(x, variant).n

    def score(self, job: Job, variant: Variant, swapped: bool) -> float:
        self._move_to(job, variant)
        measure = job.choice.measure
        moments = {view: self._pair(job, view, variant) for view in measure.views}
        if swapped:
            moments = {view: pair.swapped() for view, pair in moments.items()}
        return float(measure(moments, **job.choice.values))

    def _move_to(self, job: Job, variant: Variant) -> None:
        """Forget the decompositions that the work ahead cannot use."""
        if self._at != (variant, job.a, job.b):
            self._pairs.clear()
        if isinstance(variant, int) and self._at and self._at[0] != variant:
            self._layers.clear()
        self._at = (variant, job.a, job.b)

    def _pair(self, job: Job, view: View, variant: Variant) -> Pair:
        x, y, _ = product(job, view, self._widths, self._rows)
        needed = Product(x, y, shuffled=variant == "shuffled")
        if needed not in self._pairs:
            sums = self._tallies[needed].on(variant)
            self._pairs[needed] = Pair(self._layer(x, variant), self._layer(y, variant), sums)
        return self._pairs[needed]

    def _layer(self, seen: Seen, variant: Variant) -> Layer:
        if seen not in self._layers:
            tally = self._tallies[Product(seen, seen)]
            noise = _LEFT_BY_SUBTRACTION * np.diag(tally.whole)[:ONE]
            self._layers[seen] = Layer(str(seen.side), tally.on(variant), self._frames[seen], noise)
        return self._layers[seen]
