"""Does a model know which bracket to close? Counted overall, by depth and by distance."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from twinlens.lab.tasks.dyck.language import Sentences, nesting, partners

MIN_DISTANCE = 10
"""A nearer closer can be guessed from the last few tokens, so the paper leaves it out."""

CONFIDENT = 0.8
"""Hewitt et al. count a closer only if it holds more than this share of the closers' odds."""


@dataclass
class Count:
    """How many closers were scored, and how many were right, for each value of some property."""

    closers: Counter[int] = field(default_factory=Counter)
    right: Counter[int] = field(default_factory=Counter)

    def add(self, values: np.ndarray, right: np.ndarray) -> None:
        self.closers.update(values.tolist())
        self.right.update(values[right].tolist())

    def shares(self) -> list[tuple[int, float, int]]:
        """Each value in order, with its accuracy and its number of closers."""
        return [(value, self.right[value] / n, n) for value, n in sorted(self.closers.items())]


@dataclass
class Accuracy:
    """Running counts over a split. Only `by_distance` includes the near closers."""

    by_depth: Count = field(default_factory=Count)
    by_distance: Count = field(default_factory=Count)
    confident: int = 0

    def add(self, sentences: Sentences, scores: Float[np.ndarray, "row closer"]) -> None:
        """Count a batch, given each row's scores for the k closers."""
        opens = sentences.opens
        closing = np.flatnonzero(~opens)
        distance = closing - partners(opens)[closing]
        truth = sentences.types[closing]
        scores = scores[sentences.by_row(~opens, at_end=False)].astype(np.float64)

        right = scores.argmax(axis=1) == truth
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        share = odds[np.arange(len(truth)), truth] / odds.sum(axis=1)
        far = distance >= MIN_DISTANCE
        self.by_distance.add(distance, right)
        self.by_depth.add(nesting(opens)[closing][far], right[far])
        self.confident += int(np.sum(share[far] > CONFIDENT))

    @property
    def closers(self) -> int:
        return self.by_depth.closers.total()

    @property
    def overall(self) -> float:
        """NaN, not 0, if no closer was far enough from its opener to be scored."""
        return self.by_depth.right.total() / self.closers if self.closers else np.nan

    @property
    def hewitt(self) -> float:
        return self.confident / self.closers if self.closers else np.nan
