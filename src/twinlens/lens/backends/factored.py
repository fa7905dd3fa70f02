"""Logits that are made a slice of rows at a time, from what the output layer is given.

A text of 2,000 tokens has 1.2 GB of logits for a vocabulary of 150,000.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from twinlens.lens.backends.base import Head
from twinlens.lens.stats.devices import Array

FEWEST_CLASSES = 2048
"""Narrower outputs are kept as they are."""


@dataclass(frozen=True)
class FactoredLogits:
    states: np.ndarray
    head: Head
    classes: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), self.classes

    def __getitem__(self, rows: Any) -> Array:
        return self.head(self.states[rows])
