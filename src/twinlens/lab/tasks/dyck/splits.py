"""The study's four splits: one to train on, and three that ask more and more of a model."""

from dataclasses import dataclass

import numpy as np

from twinlens.errors import InputError
from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.tasks.dyck.sampling import Rule, sample
from twinlens.support.randomness import stream

EVALUATION = ("in_distribution", "unseen_structure", "unseen_depth")
SPLITS = ("train", *EVALUATION)


@dataclass(frozen=True)
class Language:
    """What the splits are drawn from. `max_length` counts the start and end tokens."""

    bracket_types: int
    max_depth: int
    deep_max_depth: int
    max_length: int
    seed: int

    def fresh(self, split: str, count: int) -> Sentences:
        """Plain draws, for `train` and `in_distribution`."""
        return self._fill(split, count, self.max_depth, None, "Raise data.max_length.")

    def unseen_structure(self, count: int, train: Sentences) -> Sentences:
        """Draws whose whole pattern of opens and closes is nowhere in `train`."""
        seen = set(train.structures())
        return self._fill(
            "unseen_structure",
            count,
            self.max_depth,
            lambda drawn: np.array([shape not in seen for shape in drawn.structures()], bool),
            "Training already holds almost every structure: raise data.max_length or "
            "data.max_depth, or lower data.train_sentences.",
        )

    def unseen_depth(self, count: int) -> Sentences:
        """Draws from the deeper language that go beyond the depth of any training draw."""
        return self._fill(
            "unseen_depth",
            count,
            self.deep_max_depth,
            lambda drawn: drawn.deepest > self.max_depth,
            f"Sentences of at most {self.max_length} tokens hardly ever go deeper than "
            f"{self.max_depth}: raise data.max_length or lower data.max_depth.",
        )

    def _fill(self, split: str, count: int, depth: int, keep: Rule | None, fix: str) -> Sentences:
        pieces = sample(
            stream(f"data {split}", self.seed),
            count,
            types=self.bracket_types,
            max_depth=depth,
            max_length=self.max_length,
            keep=keep,
        )
        try:
            return Sentences.join(list(pieces))
        except InputError as error:
            raise InputError(f"The {split} split cannot be filled: {error}. {fix}") from None
