"""Dividing the jobs into passes over the inputs, so that each pass fits in memory."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import psutil

from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.moment_scorer import products
from twinlens.errors import InputError, in_bytes
from twinlens.measures.views import coordinates
from twinlens.subjects import LOGITS

WORKING_BYTES = 2 * 10**9
BATCH_ROWS = 8192
FEWEST_BATCH_ROWS = 256
_FLOAT = 8
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def memory_budget(memory: float | str) -> int:
    """Bytes, from a number or from text such as `"2GB"`."""
    match = re.fullmatch(r"([\d.]+(?:e\+?\d+)?) *([kmgt]?)(i?)b?", str(memory).strip().lower())
    if match and match[1].count(".") <= 1 and match[1] != ".":
        unit = 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2]]
        return max(1, int(min(float(match[1]) * unit, 2.0**62)))
    raise InputError(f"Cannot read memory={memory!r}. Give bytes, or a size such as '2GB'.")


@dataclass(frozen=True)
class Pass:
    jobs: list[Job]
    blocks: int
    """How many of the jackknife's blocks fit at once. The rest need further passes."""
    batch_rows: int
    spare_bytes: int


@dataclass(frozen=True)
class Budget:
    widths: Mapping[Side, int]
    weights: Mapping[str, int]
    rows: int
    blocks: int
    sample: int
    limit: int | None
    hold_all_rows: bool
    """A layer that is wider than it is long is reduced with all its rows in hand."""
    can_skip: bool

    @property
    def _aim(self) -> int:
        """Without a limit from the user: two subjects' weights, and room to work."""
        return self.limit or min(
            WORKING_BYTES + sum(sorted(self.weights.values())[-2:]), self._most
        )

    @cached_property
    def _most(self) -> int:
        return self.limit or psutil.virtual_memory().available + max(self.weights.values())

    def passes(self, jobs: Sequence[Job]) -> list[Pass]:
        """Refuses, before any work, a pair that cannot fit even alone.

        Where the inputs can be read a block at a time, all the blocks together cost only one more
        pass. It is then better to keep the jobs together than to hold every block at once.
        """
        passes: list[Pass] = []
        gathered: list[Job] = []
        held: dict[Hashable, int] = {}
        blocks, used = 1 if self.can_skip and not self.hold_all_rows else self.blocks, 0
        for _, group in groupby(jobs, key=lambda job: (job.a, job.b)):
            pair = list(group)
            costs = self._costs(pair, blocks)
            growth = sum(max(0, size - held.get(key, 0)) for key, size in costs.items())
            if gathered and used + growth > 0.9 * self._aim:  # the rest is for larger batches
                passes.append(self._pass(gathered))
                gathered, held, used, growth = [], {}, 0, sum(costs.values())
            gathered += pair
            held |= {key: max(size, held.get(key, 0)) for key, size in costs.items()}
            used += growth
        return [*passes, self._pass(gathered)] if gathered else passes

    def _pass(self, jobs: list[Job]) -> Pass:
        def cost(blocks: int) -> int:
            return sum(self._costs(jobs, blocks).values())

        least = cost(1)
        if least > self._most:
            hint = "a smaller sample" if any(job.needs == "rows" for job in jobs) else "pooling"
            raise InputError(
                f"Comparing {jobs[0].a} with {jobs[0].b} needs about {in_bytes(least)}, and the "
                f"budget is {in_bytes(self._most)}. Raise memory, or try {hint} or fewer measures."
            )
        counts = [self.blocks] if self.can_skip else range(self.blocks, 1, -1)
        blocks = next((count for count in counts if cost(count) <= self._aim), 1)
        spare = max(0, self._aim - cost(blocks))
        if any(job.needs == "rows" for job in jobs):
            spare //= 2  # the other half keeps what those measures prepare
        sides = {side for job in jobs for side in (job.a, job.b)}
        more_rows = spare // sum(map(self._row_bytes, sides))
        # Half the rows are quite enough to keep a wide layer's products efficient.
        wide = any(self.widths[side] > 512 for side in sides if side.component != LOGITS)
        rows = min(BATCH_ROWS // (1 + wide), FEWEST_BATCH_ROWS + more_rows)
        return Pass(jobs, blocks, rows, spare)

    def _row_bytes(self, side: Side) -> int:
        """A batch is held as it was read; a layer also in float64, and briefly a second time."""
        return self.widths[side] * (_FLOAT if side.component == LOGITS else 3 * _FLOAT)

    def _costs(self, jobs: Sequence[Job], blocks: int) -> dict[Hashable, int]:
        """Bytes for each thing that the jobs hold, under one key if they share it."""
        costs: dict[Hashable, int] = {}
        for job in jobs:
            for key, size in self._items(job, blocks):
                costs[key] = max(size, costs.get(key, 0))
        return costs

    def _items(self, job: Job, blocks: int) -> Iterator[tuple[Hashable, int]]:
        sample = min(self.sample, self.rows)
        for side in (job.a, job.b):
            batch_rows = 2 * self.rows if self.hold_all_rows else min(self.rows, FEWEST_BATCH_ROWS)
            yield ("batch", side), batch_rows * self._row_bytes(side)
            yield ("weights", side.subject), self.weights[side.subject]
            if job.needs == "rows":
                yield ("sample", side), 2 * sample * self.widths[side] * _FLOAT
                yield "distances", 5 * sample**2 * _FLOAT
        if job.needs == "moments":
            for needed, by_block in products(job, self.widths, self.rows).items():
                x, y = (coordinates(v, self.widths[side], self.rows) for side, v in needed[:2])
                decompositions = 3 if needed.x == needed.y else 0
                # With one block at a time, its share takes the place of the shuffled sum.
                shares = (blocks + 1 if blocks > 1 else 1 - job.floor) if by_block else 0
                yield needed, x * y * _FLOAT * (1 + shares + decompositions)
                yield "workspace", 8 * x * y * _FLOAT
