"""Dyck-(k, m): the balanced strings over k bracket types, nested at most m deep.

Type t (from 1) opens with token 2t − 1 and closes with 2t. A model sees each sentence between a
start token, 0, and an end token, 2k + 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from twinlens.lab.tasks.examples import Examples, offsets, spans

MAX_TYPES = 702  # a to z, then aa to zz
CLOSERS = slice(2, None, 2)
"""Picks the k closers out of scores over the 2k + 2 tokens."""


def end_token(types: int) -> int:
    return 2 * types + 1


def nesting(opens: Bool[np.ndarray, " token"]) -> Int[np.ndarray, " token"]:
    """The depth of each bracket's pair: 1 for both brackets of an outermost pair."""
    height = np.cumsum(np.where(opens, np.int16(1), np.int16(-1)), dtype=np.int32)
    return np.asarray(height + ~opens)


def partners(opens: Bool[np.ndarray, " token"]) -> Int[np.ndarray, " token"]:
    """The index of the bracket that matches each one.

    At any one depth, openers and closers alternate, so sorting by depth puts partners side by side.
    """
    order = np.argsort(nesting(opens), kind="stable")
    partner = np.empty_like(order)
    partner[order[0::2]], partner[order[1::2]] = order[1::2], order[0::2]
    return partner


@dataclass(frozen=True, eq=False)
class Sentences:
    """Balanced sentences, end to end in one array, without their start and end tokens."""

    brackets: Int[np.ndarray, " token"]
    lengths: Int[np.ndarray, " sentence"]

    @staticmethod
    def join(parts: Sequence["Sentences"]) -> "Sentences":
        return Sentences(
            np.concatenate([part.brackets for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: slice | np.ndarray) -> "Sentences":
        lengths = self.lengths[which]
        return Sentences(self.brackets[spans(self.starts[which], lengths)], lengths)

    def __iter__(self) -> Iterator[Int[np.ndarray, " token"]]:
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            yield self.brackets[start : start + length]

    @cached_property
    def starts(self) -> Int[np.ndarray, " sentence"]:
        return offsets(self.lengths)

    @property
    def opens(self) -> Bool[np.ndarray, " token"]:
        return np.asarray(self.brackets % 2 == 1)

    @property
    def types(self) -> Int[np.ndarray, " token"]:
        """Each bracket's type, counted from 0."""
        return np.asarray((self.brackets - 1) // 2)

    @property
    def deepest(self) -> Int[np.ndarray, " sentence"]:
        return np.asarray(np.maximum.reduceat(nesting(self.opens), self.starts))

    def structures(self) -> Iterator[bytes]:
        """Each sentence's pattern of opens and closes, without the types."""
        pattern = self.opens.tobytes()
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            yield pattern[start : start + length]

    # A sentence of n brackets gives n + 1 rows: one to predict each bracket, and one for the end.

    @property
    def row_counts(self) -> Int[np.ndarray, " sentence"]:
        return np.asarray(self.lengths + 1)

    def by_row(self, values: np.ndarray, at_end: int) -> np.ndarray:
        """Give each row the value of the bracket that it predicts, or `at_end` for the last."""
        return np.insert(values, self.starts + self.lengths, at_end)

    def examples(self, types: int) -> Examples:
        """As the lab trains on them. The closers are the answers."""
        targets = self.by_row(self.brackets, end_token(types))
        return Examples(targets, targets % 2 == 0, self.row_counts)

    @staticmethod
    def of(examples: Examples) -> "Sentences":
        ends = examples.starts + examples.row_counts - 1
        return Sentences(np.delete(examples.targets, ends), examples.row_counts - 1)
