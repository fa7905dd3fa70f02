"""Does a model know which bracket to close? Counted overall, by depth and by distance."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from twinlens.lab.tasks.accuracy import Count
from twinlens.lab.tasks.dyck.language import Sentences, nesting, partners
from twinlens.lab.tasks.examples import Examples

MIN_DISTANCE = 10
"""A nearer closer can be guessed from the last few tokens, so the paper leaves it out."""

CONFIDENT = 0.8
"""Hewitt et al. count a closer only if it holds more than this share of the closers' odds."""


@dataclass
class CloserAccuracy:
    """Running counts over a split. Only `by_distance` includes the near closers."""

    by_depth: Count = field(default_factory=Count)
    by_distance: Count = field(default_factory=Count)
    confident: int = 0
    unit: str = "closers"

    def add(self, examples: Examples, scores: Float[np.ndarray, "row closer"]) -> None:
        """Count a batch, given each row's scores for the k closers."""
        sentences = Sentences.of(examples)
        opens = sentences.opens
        closing = np.flatnonzero(~opens)
        distance = closing - partners(opens)[closing]
        truth = sentences.types[closing]
        scores = scores[examples.scored].astype(np.float64)

        right = scores.argmax(axis=1) == truth
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        share = odds[np.arange(len(truth)), truth] / odds.sum(axis=1)
        far = distance >= MIN_DISTANCE
        self.by_distance.add(distance, right)
        self.by_depth.add(nesting(opens)[closing][far], right[far])
        self.confident += int(np.sum(share[far] > CONFIDENT))

    @property
    def scored(self) -> int:
        return self.by_depth.scored.total()

    @property
    def shares(self) -> dict[str, float]:
        """NaN, not 0, if no closer was far enough from its opener to be scored."""
        counts = {"accuracy": self.by_depth.right.total(), "hewitt": self.confident}
        return {name: n / self.scored if self.scored else np.nan for name, n in counts.items()}

    @property
    def breakdowns(self) -> dict[str, Count]:
        return {"depth": self.by_depth, "distance": self.by_distance}
