"""Sequences of tokens as the lab trains on them, whatever their task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from twinlens.lab.models.blueprint import START

UNFINISHED = "..."
"""The last word of an example that stops early. Its row predicts whatever comes next."""


def offsets(lengths: Int[np.ndarray, " sentence"]) -> Int[np.ndarray, " sentence"]:
    """Where each run starts, when runs of these lengths are laid end to end."""
    return np.asarray(np.cumsum(lengths) - lengths)


def spans(
    starts: Int[np.ndarray, " sentence"], lengths: Int[np.ndarray, " sentence"]
) -> Int[np.ndarray, " token"]:
    """The ranges `start, …, start + length − 1`, end to end."""
    return np.asarray(np.repeat(starts - offsets(lengths), lengths) + np.arange(lengths.sum()))


@dataclass(frozen=True, eq=False)
class Examples:
    """End to end, with a *row* for each token: the position from which it is predicted."""

    targets: Int[np.ndarray, " row"]
    scored: Bool[np.ndarray, " row"]
    """The rows whose predictions are the task's answers."""
    row_counts: Int[np.ndarray, " sentence"]
    breakdowns: Mapping[str, Int[np.ndarray, " row"]] = field(default_factory=dict)
    """Properties of each row, by which accuracy is also given."""

    def __len__(self) -> int:
        return len(self.row_counts)

    def __getitem__(self, which: slice | np.ndarray) -> "Examples":
        return self._rows(self.starts[which], self.row_counts[which])

    def beginnings(self, counts: Int[np.ndarray, " sentence"]) -> "Examples":
        """So many of the first rows of each."""
        return self._rows(self.starts, counts)

    def _rows(self, starts: np.ndarray, counts: np.ndarray) -> "Examples":
        rows = spans(starts, counts)
        breakdowns = {name: values[rows] for name, values in self.breakdowns.items()}
        return Examples(self.targets[rows], self.scored[rows], counts, breakdowns)

    def __iter__(self) -> Iterator[Int[np.ndarray, " token"]]:
        for start, count in zip(self.starts.tolist(), self.row_counts.tolist(), strict=True):
            yield self.targets[start : start + count]

    @cached_property
    def starts(self) -> Int[np.ndarray, " sentence"]:
        return offsets(self.row_counts)

    @property
    def last_targets(self) -> Int[np.ndarray, " sentence"]:
        return np.asarray(self.targets[self.starts + self.row_counts - 1])

    def inputs(self) -> Int[np.ndarray, " row"]:
        """The token that each row reads: the one before its target, or the start token."""
        tokens = np.empty_like(self.targets)
        tokens[1:] = self.targets[:-1]
        tokens[self.starts] = START
        return tokens
