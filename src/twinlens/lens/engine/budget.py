"""Dividing the requests into passes over the inputs, so that each pass fits in memory."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import psutil

from twinlens.errors import InputError
from twinlens.lens.engine.kind import FLOAT_BYTES, Pass, Sizes, StreamedKind
from twinlens.lens.requests import Request, by_kind, sides_of
from twinlens.lens.subjects import LOGITS, Side
from twinlens.support.sizes import in_bytes

WORKING_BYTES = 2 * 10**9
DEVICE_BYTES = (4 * 10**9, 25 * 10**7)
"""What the rows in hand may take of a device's memory: at first, and if it then runs out."""
BATCH_ROWS = 8192
FEWEST_BATCH_ROWS = 256


@dataclass(frozen=True)
class Budget:
    sizes: Sizes
    weights: Mapping[str, int]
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

    def passes(self, requests: Sequence[Request]) -> list[Pass]:
        """Refuses, before any work, a pair that cannot fit even alone.

        Where the inputs can be read a block at a time, all the blocks together cost only one more
        pass. It is then better to keep the requests together than to hold every block at once.
        """
        passes: list[Pass] = []
        gathered: list[Request] = []
        held: dict[Hashable, int] = {}
        blocks, used = 1 if self.can_skip and not self.hold_all_rows else self.sizes.blocks, 0
        for _, group in groupby(requests, key=lambda request: (request.a, request.b)):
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

    def _pass(self, requests: list[Request]) -> Pass:
        def cost(blocks: int) -> int:
            return sum(self._costs(requests, blocks).values())

        least, sampled = cost(1), any(request.kind.samples_rows for request in requests)
        if least > self._most:
            hint = "a smaller sample" if sampled else "pooling"
            raise InputError(
                f"Comparing {requests[0].a} with {requests[0].b} needs about {in_bytes(least)}, "
                f"and the budget is {in_bytes(self._most)}. Raise memory, or try {hint} or fewer "
                "measures."
            )
        counts = [self.sizes.blocks] if self.can_skip else range(self.sizes.blocks, 1, -1)
        blocks = next((count for count in counts if cost(count) <= self._aim), 1)
        spare = max(0, self._aim - cost(blocks))
        if sampled:
            spare //= 2  # the other half keeps what those measures prepare
        sides = sides_of(requests)
        more_rows = spare // sum(map(self._row_bytes, sides))
        # Half the rows are quite enough to keep a wide layer's products efficient.
        wide = any(self.sizes.widths[side] > 512 for side in sides if side.component != LOGITS)
        rows = min(BATCH_ROWS // 2 if wide else BATCH_ROWS, FEWEST_BATCH_ROWS + more_rows)
        return Pass(requests, blocks, rows, spare)

    def _row_bytes(self, side: Side) -> int:
        """A batch is held as it was read; a layer also in float64, and briefly a second time."""
        return self.sizes.widths[side] * (
            FLOAT_BYTES if side.component == LOGITS else 3 * FLOAT_BYTES
        )

    def _costs(self, requests: Sequence[Request], blocks: int) -> dict[Hashable, int]:
        """Bytes for each thing that the requests hold, under one key if they share it."""
        rows = self.sizes.rows
        batch_rows = 2 * rows if self.hold_all_rows else min(rows, FEWEST_BATCH_ROWS)
        costs: dict[Hashable, int] = {}
        for side in sides_of(requests):
            costs["batch", side] = batch_rows * self._row_bytes(side)
            costs["weights", side.subject] = self.weights[side.subject]
        for kind, own in by_kind(requests, StreamedKind).items():
            for request in own:
                for key, size in kind.costs(request, self.sizes, blocks):
                    costs[key] = max(size, costs.get(key, 0))
        return costs
