"""Output scores that are worked out a slice of rows at a time, from what the last layer is given.

A text of 2,000 tokens has 1.2 GB of scores for a vocabulary of 150,000.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

HEAD_INPUT = "input of the head"
"""What a model is asked for in place of its `logits`."""
MOST_SCORES = 20_000_000
"""A batch with more than so many is deferred."""


@dataclass(frozen=True)
class DeferredScores:
    states: np.ndarray
    head: Callable[[np.ndarray], np.ndarray]
    classes: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), self.classes

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.head(self.states[rows])
