"""A user's own files of tokens, with spaces between them and one example a line."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import model_validator

from twinlens.errors import InputError, listing, unknown
from twinlens.lab.tasks.base import Data, Marked, StudyTask
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.tasks.outline import (
    MAX_VOCABULARY,
    SPLIT_NAME,
    TRAIN,
    Outline,
    Split,
    worked_example,
)
from twinlens.support.randomness import stream

MAX_SPLITS = 50
NEEDS_FILES = (
    'The tokens task reads its examples from files. Under [data.files], add: train = "train.txt"'
)


class TokenData(Data):
    answer_after: str | None = None
    shifted: str | None = None

    @property
    def tested(self) -> list[str]:
        return [split for split in self.files if split != TRAIN] or [TRAIN]

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if TRAIN not in self.files:
            raise InputError(NEEDS_FILES)
        if len(self.files) > MAX_SPLITS:
            raise InputError(f"data.files may name {MAX_SPLITS} splits at most. Name fewer.")
        if odd := [split for split in self.files if not re.fullmatch(SPLIT_NAME, split)]:
            raise InputError(
                f"{odd[0]!r} cannot name a split. Use up to 40 small letters, digits, _ and -, "
                "starting with a letter."
            )
        if self.answer_after is not None and self.answer_after.split() != [self.answer_after]:
            raise InputError("data.answer_after must be one token, without spaces. Correct it.")
        if self.shifted not in (None, *self.tested):
            raise unknown("split in data.shifted:", self.shifted, self.tested)
        return self


def _worked(words: list[str], marker: str | None) -> str:
    start = words.index(marker) + 1 if marker and marker in words else len(words) - 1
    return worked_example(words[:start], words[start:])


def outline_of(data: TokenData, text: str) -> Outline:
    """From the text of the training file."""
    path, marker = Path(data.files[TRAIN]), data.answer_after
    counts: Counter[str] = Counter()
    examples, first = 0, ""
    for words in filter(None, map(str.split, text.split("\n"))):
        counts.update(words)
        examples, first = examples + 1, first or " ".join(words)
    if not examples:
        raise InputError(f"{path} is empty. Write one example a line, from line 1.")
    if len(counts) < 2:
        raise InputError(f"{path} has only the token {listing(counts)}. Put spaces between tokens.")
    if len(counts) >= MAX_VOCABULARY:
        raise InputError(
            f"{path} has {len(counts):,} different tokens, and the limit is "
            f"{MAX_VOCABULARY - 1:,}. Split rare ones into smaller pieces, with spaces between."
        )
    if marker is None and counts.total() == examples:
        raise InputError(f"Every line of {path} is a single token. Put spaces between tokens.")
    rows = counts.total() / examples
    asked = "each token" if marker is None else f"each token after {marker}"
    return Outline(
        name=data.task,
        title=f"the examples in {path.name}",
        description=f"Read a line of {path.name} from the left, and predict {asked}.",
        example=first,
        vocabulary=["START", *sorted(counts)],
        answers=list(range(1, len(counts) + 1)),
        scoring=f"How often the right token is the likeliest, in predicting {asked}. The tokens "
        "before it are always the right ones.",
        mean_rows=rows,
        splits={
            split: Split(f"the lines of {Path(data.files[split]).name}", f"the {split} split", rows)
            for split in data.tested
        },
        familiar=data.tested[0],
        learned_on=data.tested[0],
        shifted=data.shifted or data.tested[-1],
        trains_on_all=marker is None,
        worked_example=_worked(first.split(), marker),
    )


class TokenTask(StudyTask):
    data: TokenData
    _unknown = (
        "which is nowhere in the training file. Add examples of it there, or remove the line."
    )

    def _tokens(self, words: Sequence[str], limit: int) -> list[int]:
        """A marker without its spaces also makes an unknown token, so it is looked for first."""
        marker = self.data.answer_after
        if marker is not None and marker not in words:
            raise InputError(
                f"lacks the marker {marker!r}. Put it before the target, with a space on each side."
            )
        return super()._tokens(words, limit)

    def mark(self, words: Sequence[str]) -> Marked:
        """Where the marker occurs twice, the answer begins after the first."""
        marker = self.data.answer_after
        first = 0 if marker is None else words.index(marker) + 1
        if first == len(words):
            raise InputError(f"has nothing after the marker {marker!r}. Add its target.")
        scored = [place >= first for place in range(len(words))]
        return Marked(scored, {"length": [len(words)] * len(words)})

    def fewer(self, examples: Examples, most: int | None) -> Examples:
        """From all over the file, which may well be sorted."""
        return examples[np.sort(stream("fewer").permutation(len(examples))[:most])]
