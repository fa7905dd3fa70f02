"""Packing a batch's sentences into a few fixed shapes, with almost no padding.

A batch's longest sentence is some nine times its average, so padding to it wastes nine tenths of
the work. Packing only changes where each token sits: the loss and gradient are the padded batch's.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from twinlens.lab.models.blueprint import RECURRENT, Blueprint
from twinlens.lab.models.tile import Tile
from twinlens.lab.tasks.examples import Examples, spans

Shape = tuple[int, int]
"""A tile's rows, and the slots in each."""
LARGE_TILE = 8192


def training_shapes(plan: Blueprint, *, large: bool = False) -> list[Shape]:
    """Shortest rows first. Each shape costs a compilation, so there are only a few.

    Attention costs the square of a row's length, so short sentences get short rows, and a tile is
    kept small enough for its activations to stay in the cache. Recurrence gains nothing from
    short rows, and is faster with several rows advancing together. A GPU is held back by the
    number of kernels that it launches, so it gets one `large` shape.
    """
    longest = plan.max_length
    if large:
        return [(max(1, LARGE_TILE // longest), longest)]
    if not plan.shares_rows:
        lengths = [length for length in (8, 32, 128, 512, 2048) if length < longest]
        return [(max(1, 256 // length), length) for length in (*lengths, longest)]
    if plan.family in RECURRENT:
        return [(3, longest)]
    if longest <= 128:
        return [(128 // longest, longest)]
    lengths = [length for length in (64, 128, 256, 384, 512, 1024, 2048) if length < longest]
    return [(max(1, 256 // length), length) for length in (*lengths, longest)]


@dataclass(frozen=True)
class Packed:
    columns: Tile
    """Every tile's slots, end to end in one dimension."""
    shapes: list[Shape]
    """Each tile's, longest rows first."""
    slots: Int[np.ndarray, " row"]
    """Where each row of the batch went."""

    @cached_property
    def tiles(self) -> list[Tile]:
        ends = np.prod(self.shapes, axis=1).cumsum()
        return [
            Tile(*(column[end - prod(shape) : end].reshape(shape) for column in self.columns))
            for end, shape in zip(ends, self.shapes, strict=True)
        ]


def pack(
    examples: Examples,
    shapes: list[Shape],
    weights: Float[np.ndarray, " row"] | None = None,
    *,
    share_rows: bool = True,
) -> Packed:
    counts = examples.row_counts
    starts, used = _place(counts.tolist(), shapes, share_rows)
    slots, size = spans(starts, counts), sum(map(prod, used))

    def spread(values: Any, padding: int = 0, dtype: type = np.int32) -> np.ndarray:
        flat: np.ndarray = np.full(size, padding, dtype)
        flat[slots] = values
        return flat

    columns: list[Any] = [
        spread(examples.inputs()),
        spread(examples.targets),
        spread(slots - np.repeat(starts, counts)),
        spread(np.repeat(np.arange(len(counts)), counts), padding=-1),
        spread(0 if weights is None else weights, dtype=np.float32),
        spread(examples.scored, dtype=np.bool_),
    ]
    return Packed(Tile(*columns), used, slots)


def _place(
    counts: list[int], shapes: list[Shape], share_rows: bool
) -> tuple[np.ndarray, list[Shape]]:
    """Best fit, longest first. Gives each sentence's first slot, and the tiles opened."""
    starts = np.empty(len(counts), np.int64)
    used: list[Shape] = []
    gaps: list[tuple[int, int]] = []  # (free slots, the first of them), smallest gap first
    total = 0
    for sentence in sorted(range(len(counts)), key=counts.__getitem__, reverse=True):
        count = counts[sentence]
        if not gaps or gaps[-1][0] < count:
            rows, length = next(shape for shape in shapes if shape[1] >= count)
            used.append((rows, length))
            for _ in range(rows):
                insort(gaps, (length, total))
                total += length
        free, start = gaps.pop(bisect_left(gaps, (count, 0)))
        starts[sentence] = start
        if share_rows:
            insort(gaps, (free - count, start + count))
    return starts, used
