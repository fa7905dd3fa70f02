"""The Dyck languages as a study's task."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from twinlens.errors import InputError, unknown
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.tasks.accuracy import Tally
from twinlens.lab.tasks.base import Data, Splits, StudyTask
from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.accuracy import MIN_DISTANCE, CloserAccuracy
from twinlens.lab.tasks.dyck.breakdowns import depth_and_distance
from twinlens.lab.tasks.dyck.language import MAX_TYPES, Sentences, end_token
from twinlens.lab.tasks.dyck.splits import SPLITS, Language
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.tasks.outline import MAX_LENGTH, TRAIN, Outline, Split, worked_example

NAME = "dyck"


class DyckData(Data):
    bracket_types: int = Field(ge=2, le=MAX_TYPES)
    max_depth: int = Field(ge=1, le=1000)
    deep_max_depth: int = Field(ge=2, le=2000)
    max_length: int = Field(ge=4, le=MAX_LENGTH)

    @property
    def language(self) -> Language:
        return Language(
            self.bracket_types, self.max_depth, self.deep_max_depth, self.max_length, self.seed
        )

    @model_validator(mode="after")
    def _deep_split_is_possible(self) -> Self:
        if strange := [split for split in self.files if split not in SPLITS]:
            raise unknown("split in data.files:", strange[0], SPLITS)
        if "unseen_depth" in self.files:
            return self
        if self.deep_max_depth <= self.max_depth:
            raise InputError(
                f"data.deep_max_depth is {self.deep_max_depth}, so unseen_depth could hold nothing "
                f"deeper than training. Raise it above data.max_depth, {self.max_depth}."
            )
        if self.max_length < 2 * (self.max_depth + 2):
            raise InputError(
                f"No sentence of {self.max_length} tokens is deeper than {self.max_depth}, so "
                "unseen_depth cannot be filled. Raise data.max_length or lower data.max_depth."
            )
        return self


def _outline(data: DyckData) -> Outline:
    types, depth = data.bracket_types, data.max_depth

    def split(name: str, meaning: str, phrase: str, walks: int) -> Split:
        """A fair walk between 0 and m averages 4m brackets, and the rarer sentences are longer."""
        if name in data.files:
            meaning = f"the sentences in {Path(data.files[name]).name}"
        return Split(meaning, phrase, min(4 * depth * walks, data.max_length))

    own = TRAIN in data.files
    nested = "" if own else f", nested at most {depth} deep in training"
    return Outline(
        name=NAME,
        title="your own sentences" if own else f"Dyck-({types}, {depth})",
        description=f"Predict closing brackets. A “sentence” is a string of {types} kinds of "
        f"bracket{nested}. Wherever one closes, the model must say which kind: that of the latest "
        "bracket still open.",
        example="(a (b b) (b (a a) b) a)",
        vocabulary=[*text.WORDS[: 2 * types + 1], "END"],
        answers=list(range(2, 2 * types + 1, 2)),
        scoring="How often the right closing bracket is the likeliest, where the bracket that it "
        f"closes is at least {MIN_DISTANCE} positions back.",
        mean_rows=min(4 * depth, data.max_length),
        splits={
            "in_distribution": split(
                "in_distribution", "fresh sentences like those of training", "in-distribution sentences", 1
            ),
            "unseen_structure": split(
                "unseen_structure",
                "patterns of brackets that training never had",
                "unseen structures",
                3,
            ),
            "unseen_depth": split(
                "unseen_depth", "sentences nested deeper than any in training", "unseen depths", 6
            ),
        },
        familiar="in_distribution",
        learned_on="unseen_structure",
        shifted="unseen_depth",
        trains_on_all=True,
        worked_example=worked_example(list("[()()"), ["]"]),
    )


@dataclass(frozen=True)
class Construction:
    """Builds the solution of Yao et al. (2021), which can count to `max_depth`."""

    types: int
    max_depth: int

    @property
    def width(self) -> int:
        """Room for two bracket types and a depth, all one-hot, and eight single numbers."""
        return max(80, 2 * self.types + (self.max_depth + 1) + 8)

    def __call__(self, plan: Blueprint, seed: int) -> Any:
        from twinlens.lab.tasks.dyck.construction import construct  # it needs JAX

        return construct(plan, self.types, self.max_depth)


class DyckTask(StudyTask):
    data: DyckData
    spare_positions = 1  # the end token's

    def __init__(self, data: DyckData) -> None:
        super().__init__(data, _outline(data))

    def draw(self, split: str, count: int, made: Splits) -> Examples:
        language = self.data.language
        if split == "unseen_structure":
            drawn = language.unseen_structure(count, Sentences.of(made[TRAIN]))
        elif split == "unseen_depth":
            drawn = language.unseen_depth(count)
        else:
            drawn = language.fresh(split, count)
        return drawn.examples(self.data.bracket_types)

    def read(self, path: Path, content: str) -> tuple[Examples, int]:
        everything = text.parse(content.split("\n"), str(path))
        if (types := int(everything.types.max()) + 1) > self.data.bracket_types:
            raise InputError(
                f"{path} uses the bracket {text.TYPE_NAMES[types - 1]!r}, but the study has only "
                f"{self.data.bracket_types} types. Set data.bracket_types to {types}."
            )
        kept = everything[everything.lengths + 2 <= self.data.max_length]
        if not len(kept):
            raise InputError(f"Every line of {path} is too long. Raise data.max_length.")
        return kept.examples(self.data.bracket_types), len(everything) - len(kept)

    def _overlap(self, split: str, made: Splits) -> tuple[int, str]:
        train, sentences = Sentences.of(made[TRAIN]), Sentences.of(made[split])
        if split == "unseen_depth":
            count = int((sentences.deepest <= train.deepest.max()).sum())
            return count, "are no deeper than the deepest in training"
        if split == "unseen_structure":
            seen = set(train.structures())
            count = sum(structure in seen for structure in sentences.structures())
            return count, "have a structure that occurs in training"
        return super()._overlap(split, made)

    def facts(self, made: Splits, plans: Iterable[Blueprint]) -> dict[str, Any]:
        deepest = {split: int(Sentences.of(each).deepest.max()) for split, each in made.items()}
        if self.hand_built() in plans and self.data.deep_max_depth < max(deepest.values()):
            raise InputError(
                f"Your sentences nest {max(deepest.values())} deep, and construction counts only "
                f"to data.deep_max_depth, {self.data.deep_max_depth}. Raise that."
            )
        return {"deepest": deepest}

    def hand_built(self) -> Blueprint:
        maker = Construction(self.data.bracket_types, self.data.deep_max_depth)
        vocabulary = len(self.outline.vocabulary)
        return Blueprint("construction", maker.width, vocabulary, self.data.max_length, maker=maker)

    def is_text(self, source: str) -> bool:
        return source.lstrip().startswith("(")

    def parse(self, lines: Iterable[str], source: str) -> Examples:
        """The last row of an unfinished sentence is asked for the closer that is due."""
        sentences, written = text.parse_unfinished(lines, source)
        known = self.data.bracket_types
        if (types := int(sentences.types.max()) + 1) > known:
            raise InputError(
                f"The sentences use the bracket {text.TYPE_NAMES[types - 1]!r}, but the model "
                f"knows only a to {text.TYPE_NAMES[known - 1]}. Use those."
            )
        return sentences.examples(known).beginnings(written + 1)

    def unfinished(self, examples: Examples) -> np.ndarray:
        return np.asarray(examples.last_targets != end_token(self.data.bracket_types))

    def to_arrays(self, examples: Examples) -> dict[str, np.ndarray]:
        sentences = Sentences.of(examples)
        return {"brackets": sentences.brackets, "lengths": sentences.lengths}

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Examples:
        return Sentences(**arrays).examples(self.data.bracket_types)

    def labels(self, examples: Examples) -> np.ndarray:
        """An opener has its type too."""
        at_end = examples.targets == end_token(self.data.bracket_types)
        return np.where(at_end, 0, (examples.targets - 1) // 2)

    def breakdowns(self, examples: Examples) -> dict[str, np.ndarray]:
        return depth_and_distance(examples, self.data.bracket_types)

    @property
    def cuts(self) -> dict[str, list[int]]:
        """Beyond the trained depths; and past the bracket just opened, and the near ones."""
        return {"depth": [self.data.max_depth + 1], "distance": [2, MIN_DISTANCE]}

    def tally(self) -> Tally:
        return CloserAccuracy()
