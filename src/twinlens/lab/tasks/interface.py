"""The public interface of a task that is drawn at random."""

from collections.abc import Mapping, Sequence

import numpy as np


class Task:
    """A task for a study. Subclass it, and name the subclass in `data.task` by its import path.

    A model reads an example from the left and predicts each next token. It is trained on, and
    judged by, the tokens that are scored. The subclass's docstring describes the task in the
    report.

    Attributes:
        vocabulary: Every token, as a string without spaces.
        splits: The sets that models are tested on, each with a few words on what it holds. The
            first is in distribution, drawn like `"train"`. The last is out of distribution,
            unless `data.shifted` names another.
        answers: The tokens that can stand at a scored position. By default, all of them.
        max_length: `data.max_length`. No example may have more tokens.

    Example:
        >>> import twinlens
        >>> class Echo(twinlens.Task):
        ...     "Say the first letter again."
        ...     vocabulary = ("a", "b")
        ...     splits = {"in_distribution": "four letters", "longer": "eight letters"}
        ...     def draw(self, split, rng):
        ...         letters = rng.choice(self.vocabulary, 8 if split == "longer" else 4).tolist()
        ...         return [*letters, letters[0]]
        ...     def scored(self, tokens):
        ...         return [place == len(tokens) - 1 for place in range(len(tokens))]
        >>> Echo(max_length=16).scored(["a", "b", "a"])
        [False, False, True]
    """

    vocabulary: Sequence[str] = ()
    splits: Mapping[str, str] = {}
    answers: Sequence[str] | None = None

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length

    def draw(self, split: str, rng: np.random.Generator) -> Sequence[str]:
        """One example of `"train"` or of one of `splits`. All chance must come from `rng`."""
        raise NotImplementedError("it must define draw(self, split, rng)")

    def scored(self, tokens: Sequence[str]) -> Sequence[bool]:
        """For each token, whether predicting it counts. By default every one does."""
        return [True] * len(tokens)

    def breakdowns(self, tokens: Sequence[str]) -> Mapping[str, Sequence[int]]:
        """By name, a whole number for each token. Accuracy is also given for each of its values."""
        return {}
