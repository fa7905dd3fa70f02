"""The training examples on the device, and the order in which each seed meets them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int

from twinlens.lab.training.fused.weight_offsets import padded_slots

Order = Int[np.ndarray, " drawn"]
"""The numbers of the examples that one seed trains on: one batch after another, for every step."""

_STEPS_AT_ONCE = 2**14  # bounds the memory that finding the fullest batch takes


@dataclass(frozen=True, eq=False)
class Batches:
    """Every batch of some seeds."""

    orders: torch.Tensor
    """One row for each seed."""
    steps: int
    room: int
    """The slots that the fullest batch needs."""


class Corpus:
    """Every example's rows end to end, with each example's number of rows. Stacks share it."""

    def __init__(
        self,
        inputs: Int[np.ndarray, " row"],
        targets: Int[np.ndarray, " row"],
        counts: Int[np.ndarray, " example"],
        device: str,
    ) -> None:
        if not len(inputs) == len(targets) == counts.sum() or counts.min() < 1:
            raise ValueError("Each example needs a row, and each row an input and a target.")
        if len(inputs) >= 2**31:
            raise ValueError(f"{len(inputs):,} rows are too many for 32-bit offsets.")
        self.device = torch.device(device)
        self.longest = int(counts.max())
        self.highest_token = int(max(inputs.max(), targets.max()))
        self.inputs, self.targets = self._put(inputs), self._put(targets)
        self.counts, self.starts = self._put(counts), self._put(counts.cumsum() - counts)
        self._sent: dict[tuple[int, ...], tuple[list[Order], Batches]] = {}

    def batches(self, orders: Sequence[Order], batch_size: int) -> Batches:
        """Stacks that give the very same arrays, as a study's widths do, share one copy."""
        key = (batch_size, *map(id, orders))
        if key not in self._sent:  # the arrays are kept, so that no others can take their ids
            self._sent[key] = list(orders), self._send(orders, batch_size)
        return self._sent[key][1]

    def _put(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(array, np.int32), device=self.device)

    def _send(self, orders: Sequence[Order], batch_size: int) -> Batches:
        steps = len(orders[0]) // batch_size
        sent = torch.empty(len(orders), steps * batch_size, dtype=torch.int32, device=self.device)
        for row, order in zip(sent, orders, strict=True):
            if steps == 0 or order.shape != row.shape:
                raise ValueError("Each seed's order must hold the same number of whole batches.")
            if order.min() < 0 or order.max() >= len(self.counts):
                raise ValueError("An order names an example that the corpus lacks.")
            row.copy_(self._put(order))
        parts = torch.split(sent.view(-1, batch_size), _STEPS_AT_ONCE)
        fullest = max(int(self.counts[part].sum(1).max()) for part in parts)
        return Batches(sent, steps, padded_slots(fullest))
