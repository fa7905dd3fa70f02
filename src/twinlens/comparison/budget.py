"""Dividing the jobs into passes over the inputs, so that each pass fits in memory."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import psutil

from twinlens.comparison.jobs import Job, Side
from twinlens.comparison.moment_scorer import products
from twinlens.errors import InputError, in_bytes
from twinlens.measures.views import coordinates

BATCH_ROWS = 8192
FEWEST_BATCH_ROWS = 256
_FLOAT = 8
_PER_BATCH_VALUE = 4 * _FLOAT  # as it was read, sorted by block, shifted, and shuffled
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def memory_budget(memory: float | str | None) -> int:
    """Bytes, from a number or text such as `"2GB"`. By default half the memory, up to 8 GB."""
    if memory is None:
        return min(8 * 10**9, psutil.virtual_memory().total // 2)
    match = re.fullmatch(r"([\d.]+(?:e\+?\d+)?) *([kmgt]?)(i?)b?", str(memory).strip().lower())
    if match and match[1].count(".") <= 1 and match[1] != ".":
        unit = 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2]]
        return int(min(float(match[1]) * unit, 2.0**62))
    raise InputError(f"Cannot read memory={memory!r}. Give bytes, or a size such as '2GB'.")


@dataclass(frozen=True)
class Pass:
    jobs: list[Job]
    blocks: int
    """How many of the jackknife's blocks fit at once. The rest need the pass to be repeated."""
    batch_rows: int
    spare_bytes: int


@dataclass(frozen=True)
class Budget:
    widths: Mapping[Side, int]
    rows: int
    blocks: int
    sample: int
    memory: int
    hold_all_rows: bool
    """A layer that is wider than it is long is reduced with all its rows in hand."""

    def passes(self, jobs: Sequence[Job]) -> list[Pass]:
        """Refuses, before any work, a pair that cannot fit even alone."""
        passes: list[Pass] = []
        gathered: list[Job] = []
        held: dict[Hashable, int] = {}
        used = 0
        for _, group in groupby(jobs, key=lambda job: (job.a, job.b)):
            pair = list(group)
            costs = self._costs(pair, self.blocks)
            growth = sum(max(0, size - held.get(key, 0)) for key, size in costs.items())
            if gathered and used + growth > 0.75 * self.memory:  # the rest is for larger batches
                passes.append(self._pass(gathered))
                gathered, held, used, growth = [], {}, 0, sum(costs.values())
            gathered += pair
            held |= {key: max(size, held.get(key, 0)) for key, size in costs.items()}
            used += growth
        return [*passes, self._pass(gathered)] if gathered else passes

    def _pass(self, jobs: list[Job]) -> Pass:
        for blocks in range(self.blocks, 0, -1):
            used = sum(self._costs(jobs, blocks).values())
            if used <= self.memory:
                break
        else:
            hint = "a smaller sample" if any(job.needs == "rows" for job in jobs) else "pooling"
            raise InputError(
                f"Comparing {jobs[0].a} with {jobs[0].b} needs about {in_bytes(used)}, and the "
                f"budget is {in_bytes(self.memory)}. Raise memory, or try {hint} or fewer measures."
            )
        spare = self.memory - used
        sides = {side for job in jobs for side in (job.a, job.b)}
        more_rows = spare // (2 * _PER_BATCH_VALUE * sum(self.widths[side] for side in sides))
        batch_rows = min(BATCH_ROWS, FEWEST_BATCH_ROWS + more_rows)
        return Pass(jobs, blocks, batch_rows, spare // 2)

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
            batch_rows = self.rows if self.hold_all_rows else min(self.rows, FEWEST_BATCH_ROWS)
            yield ("batch", side), batch_rows * self.widths[side] * _PER_BATCH_VALUE
            if job.needs == "rows":
                yield ("sample", side), 2 * sample * self.widths[side] * _FLOAT
                yield "distances", 5 * sample**2 * _FLOAT
        if job.needs == "moments":
            for needed, by_block in products(job, self.widths, self.rows).items():
                x, y = (coordinates(v, self.widths[side], self.rows) for side, v in needed[:2])
                decompositions = 4 if needed.x == needed.y else 0
                yield needed, x * y * _FLOAT * (2 + blocks * by_block + decompositions)
                yield "workspace", 6 * x * y * _FLOAT
