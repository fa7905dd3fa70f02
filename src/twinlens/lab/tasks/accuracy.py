"""How often a model's answers are right: overall, and by each of its task's breakdowns."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from jaxtyping import Float

from twinlens.lab.tasks.examples import Examples


@dataclass
class Count:
    """How many rows were scored, and how many were right, for each value of some property."""

    scored: Counter[int] = field(default_factory=Counter)
    right: Counter[int] = field(default_factory=Counter)

    def add(self, values: np.ndarray, right: np.ndarray) -> None:
        self.scored.update(values.tolist())
        self.right.update(values[right].tolist())

    def shares(self) -> list[tuple[int, float, int]]:
        """Each value in order, with its accuracy and its number of rows."""
        return [(value, self.right[value] / n, n) for value, n in sorted(self.scored.items())]


class Tally(Protocol):
    """Running counts over a split."""

    unit: str
    """The column that holds a number of scored rows."""

    def add(self, examples: Examples, scores: Float[np.ndarray, "row answer"]) -> None: ...

    @property
    def scored(self) -> int: ...

    @property
    def shares(self) -> dict[str, float]:
        """`accuracy`, and any others that the task has."""

    @property
    def breakdowns(self) -> Mapping[str, Count]: ...


class Accuracy:
    unit = "scored"

    def __init__(self, answers: Sequence[int]) -> None:
        self._answers, self._right, self.scored = np.array(answers), 0, 0
        self.breakdowns: dict[str, Count] = defaultdict(Count)

    def add(self, examples: Examples, scores: Float[np.ndarray, "row answer"]) -> None:
        rows = examples.scored
        right = self._answers[scores[rows].argmax(axis=1)] == examples.targets[rows]
        self._right, self.scored = self._right + int(right.sum()), self.scored + len(right)
        for name, values in examples.breakdowns.items():
            self.breakdowns[name].add(values[rows], right)

    @property
    def shares(self) -> dict[str, float]:
        return {"accuracy": self._right / self.scored}
