"""A cell whose score comes from the mean of a term for each row, summed block by block."""

from collections.abc import Iterator, Mapping

import numpy as np

from twinlens.comparison.cells import Cell
from twinlens.comparison.chunk import Variant
from twinlens.errors import InputError, Undefined
from twinlens.stats import jackknife
from twinlens.subjects import Batch, Inputs, Living, Rows

POSITIONS = 2048


def batches(subjects: Mapping[str, Living], inputs: Inputs, positions: int) -> Iterator[Batch]:
    """One pass, in batches of about this many positions, however they are pooled into rows."""
    pooled = max(subject.positions_per_row for subject in subjects.values())
    return inputs.batches(max(4, positions // pooled))


def blocks_of(rows: Rows, batch: Batch, inputs: Inputs, seed: int) -> np.ndarray:
    """Each row's block of the jackknife, which is its example's."""
    assert batch.examples is not None
    examples, first = np.unique(batch.examples, return_index=True)
    groups = batch.groups[first].take(np.searchsorted(examples, rows.examples), mode="clip")
    return jackknife.assign(groups, jackknife.block_count(inputs.groups), seed)


def partners(kinds: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For a floor: each row's random partner among others of its kind, or itself if alone."""
    order = np.lexsort([draws[: len(kinds)], kinds])
    firsts, counts = np.searchsorted(kinds[order], kinds[order]), np.bincount(kinds)[kinds[order]]
    others = np.empty_like(order)
    others[order] = order[firsts + (np.arange(len(order)) - firsts + 1) % counts]
    return others


class Terms:
    def __init__(self, cell: Cell, inputs: Inputs) -> None:
        self.cell, self._blocks = cell, jackknife.block_count(inputs.groups)
        self._counts = {shuffled: np.zeros(self._blocks, np.int64) for shuffled in (False, True)}
        self._sums: dict[bool, np.ndarray] = {}

    @property
    def failed(self) -> bool:
        return "whole" in self.cell.reasons

    def fail(self, reason: object) -> None:
        self.cell.reasons["whole"] = str(reason)

    def add(self, x: np.ndarray, y: np.ndarray, blocks: np.ndarray, *, shuffled: bool) -> None:
        choice = self.cell.job.choice
        measure = choice.measure
        terms = np.asarray(measure(x, y, **choice.values_for(measure.function)), np.float64)
        if terms.shape[:1] != blocks.shape or (terms.ndim > 1 and not measure.finish):
            raise InputError(
                f"{measure.name} returned shape {terms.shape} for {len(blocks)} rows. "
                "Return one number for each row."
            )
        members = blocks == np.arange(self._blocks)[:, None]
        self._sums[shuffled] = self._sums.get(shuffled, 0) + np.tensordot(members, terms, 1)
        self._counts[shuffled] += members.sum(axis=1)

    def finish(self) -> Cell:
        cell, counts = self.cell, self._counts[False]
        rows = int(counts.sum())
        if not rows and not self.failed:
            self.fail("no row counts")
        if not self.failed:
            cell.rows, total = rows, self._sums[False].sum(axis=0)
            self._score("whole", total, rows)
            if True in self._sums and not self._counts[True].any():
                cell.doubt = "no floor: each example fills a batch, so none can be shuffled"
            elif True in self._sums:
                self._score("shuffled", self._sums[True].sum(axis=0), self._counts[True].sum())
            for block in range(self._blocks * cell.job.interval):
                self._score(block, total - self._sums[False][block], rows - counts[block])
        return cell

    def _score(self, variant: Variant, total: np.ndarray, rows: int) -> None:
        measure = self.cell.job.choice.measure
        try:
            if not rows:
                raise Undefined("no row counts")
            value = measure.finish(total / rows) if measure.finish else total / rows
            self.cell.scores[variant] = measure.settle(value)
        except (Undefined, ValueError) as reason:
            self.cell.reasons[variant] = str(reason)
