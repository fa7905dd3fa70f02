"""What the lab asks of any task. Each kind of task fills in where its examples come from."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from twinlens.errors import InputError, counted
from twinlens.lab.models.blueprint import START, Blueprint
from twinlens.lab.tasks.accuracy import Accuracy, Tally
from twinlens.lab.tasks.examples import UNFINISHED, Examples
from twinlens.lab.tasks.outline import MAX_LENGTH, TRAIN, Outline
from twinlens.lens.components import NO_LABEL
from twinlens.support.settings import Count, Section, Seed

Splits = Mapping[str, Examples]
_BREAKDOWN = "by."  # begins the name of a stored breakdown


class Data(Section):
    """The settings in `[data]` that every task has."""

    task: str = "dyck"
    max_length: int = Field(ge=2, le=MAX_LENGTH)
    train_sentences: Count
    eval_sentences: Count
    seed: Seed
    files: dict[str, str] = {}
    encoding: str | None = None


class Marked(NamedTuple):
    """Which of an example's tokens are scored, and each breakdown's value at each token."""

    scored: Sequence[bool]
    breakdowns: Mapping[str, Sequence[int]]


class StudyTask:
    spare_positions = 0
    """How many more positions an example takes than it has rows."""

    def __init__(self, data: Data, outline: Outline) -> None:
        self.data, self.outline = data, outline

    # Where examples come from.

    def draw(self, split: str, count: int, made: Splits) -> Examples:
        """A split that has no file. Asking for more must leave the first ones as they were."""
        raise NotImplementedError

    def still_draws(self, split: str, stored: Examples) -> bool:
        """Whether the task's code is still that which drew these."""
        return True

    def read(self, path: Path, content: str) -> tuple[Examples, int]:
        """A split from a file, and how many of its lines were dropped as too long."""
        lines = content.split("\n")
        return self._from_lines(lines, str(path), self.data.max_length, may_stop_early=False), 0

    def overlaps(self, made: Splits) -> Iterator[str]:
        """A split from a file has no rule to keep it apart from training, so count how apart it
        is."""
        for split, examples in made.items():
            if split != TRAIN and self._may_overlap(split):
                count, overlap = self._overlap(split, made)
                if count:
                    yield (
                        f"{count:,} of the {counted(len(examples), 'sentence')} of {split} "
                        f"{overlap}. Remove them if the split should overlap with training in "
                        "nothing."
                    )

    def _may_overlap(self, split: str) -> bool:
        return bool({split, TRAIN} & self.data.files.keys())

    def _overlap(self, split: str, made: Splits) -> tuple[int, str]:
        seen = {tokens.tobytes() for tokens in made[TRAIN]}
        count = sum(tokens.tobytes() in seen for tokens in made[split])
        return count, "also occur in training (short ones will, by chance)"

    def facts(self, made: Splits, plans: Iterable[Blueprint]) -> dict[str, Any]:
        """What `run.json` keeps about the splits. Refuses those that a model cannot take."""
        return {}

    def hand_built(self) -> Blueprint:
        """A model that is written by hand to solve the task."""
        raise InputError(
            f"There is no construction for {self.outline.title}. Remove it from "
            "models.architectures."
        )

    # As text.

    def mark(self, words: Sequence[str]) -> Marked:
        """A fault is raised as the end of a sentence about the example."""
        raise NotImplementedError

    def is_text(self, source: str) -> bool:
        """Whether a string is examples, and not the name of a file or a split."""
        words = source.split()
        return len(words) > 1 and words[0] in self._numbers

    def lines(self, examples: Examples) -> Iterator[str]:
        vocabulary = self.outline.vocabulary
        for tokens, unfinished in zip(examples, self.unfinished(examples), strict=True):
            *words, last = (vocabulary[token] for token in tokens.tolist())
            yield " ".join([*words, UNFINISHED if unfinished else last])

    def parse(self, lines: Iterable[str], source: str) -> Examples:
        """What a checkpoint is to read: one example a line, which may be unfinished."""
        return self._from_lines(lines, source, MAX_LENGTH, may_stop_early=True)

    def unfinished(self, examples: Examples) -> np.ndarray:
        """Which of them stop early. The start token stands in for a target that is not known."""
        return np.asarray(examples.last_targets == START)

    def _from_lines(
        self, lines: Iterable[str], source: str, limit: int, *, may_stop_early: bool
    ) -> Examples:
        """Blank lines are skipped."""
        numbered = enumerate(map(str.split, lines), start=1)
        found = ((f"{source}, line {number},", words) for number, words in numbered if words)
        examples = self._encode(found, limit, may_stop_early=may_stop_early)
        if not len(examples):
            raise InputError(f"{source} is empty. Write one example a line, from line 1.")
        return examples

    def _encode(
        self,
        named: Iterable[tuple[str, Sequence[str]]],
        limit: int,
        *,
        may_stop_early: bool = False,
    ) -> Examples:
        """Each example comes with the words that begin a message about it."""
        targets, scored, counts = array("h"), array("b"), []
        breakdowns: dict[str, array[int]] = defaultdict(lambda: array("i"))
        may_stop_early = may_stop_early and UNFINISHED not in self._numbers
        hint = f" If it is unfinished, end it with {UNFINISHED!r}." if may_stop_early else ""
        for name, words in named:
            stops_early = may_stop_early and words[-1] == UNFINISHED
            try:
                if stops_early:  # the task's rules are for whole examples, so they are not asked
                    targets.extend([*self._numbered(words[:-1], limit), START])
                    marked = Marked([False] * (len(words) - 1) + [True], {})
                else:
                    targets.extend(self._tokens(words, limit))
                    marked = self.mark(words)
            except InputError as fault:
                raise InputError(f"{name} {fault}{'' if stops_early else hint}") from None
            scored.extend(marked.scored)
            counts.append(len(words))
            for key, values in marked.breakdowns.items():
                breakdowns[key].extend(values)
        if may_stop_early and START in targets:
            breakdowns.clear()
        if partial := [key for key, values in breakdowns.items() if len(values) != len(targets)]:
            raise InputError(f"Only some examples have the breakdown {partial[0]}. Give all it.")
        by_name = {key: np.array(values) for key, values in breakdowns.items()}
        return Examples(np.array(targets), np.array(scored, bool), np.array(counts), by_name)

    def _tokens(self, words: Sequence[str], limit: int) -> list[int]:
        """Of a whole example."""
        return self._numbered(words, limit)

    def _numbered(self, words: Sequence[str], limit: int) -> list[int]:
        if len(words) > limit:
            raise InputError(
                f"has {len(words):,} tokens, and the limit is {limit:,}. Shorten it, or raise "
                "data.max_length."
            )
        try:
            return [self._numbers[word] for word in words]
        except KeyError as error:
            raise InputError(
                f"has the token {str(error.args[0])[:40]!r}, {self._unknown}"
            ) from None

    _unknown = "which is not in the task's vocabulary. Remove it, or add it there."

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.outline.vocabulary) if number}

    # In a run folder, and in its tables.

    def to_arrays(self, examples: Examples) -> dict[str, np.ndarray]:
        arrays = {"tokens": examples.targets, "scored": examples.scored}
        breakdowns = {_BREAKDOWN + name: x for name, x in examples.breakdowns.items()}
        return arrays | breakdowns | {"lengths": examples.row_counts}

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Examples:
        names = sorted(name for name in arrays if name.startswith(_BREAKDOWN))
        breakdowns = {name.removeprefix(_BREAKDOWN): arrays[name] for name in names}
        return Examples(arrays["tokens"], arrays["scored"], arrays["lengths"], breakdowns)

    def fewer(self, examples: Examples, most: int | None) -> Examples:
        """Those that an earlier checkpoint is scored on."""
        return examples[:most]

    def labels(self, examples: Examples) -> np.ndarray:
        """Each scored row's place among the answers."""
        places = np.zeros(len(self.outline.vocabulary), np.int64)
        places[self.outline.answers] = np.arange(len(self.outline.answers))
        places[START] = NO_LABEL
        return np.asarray(places[examples.targets])

    def breakdowns(self, examples: Examples) -> Mapping[str, np.ndarray]:
        """Each row's value of what scores can be broken down by, or NaN where it has none."""
        return examples.breakdowns

    @property
    def cuts(self) -> Mapping[str, Sequence[int]]:
        """Where a study begins the levels of a breakdown, if not at equal counts."""
        return {}

    def tally(self) -> Tally:
        return Accuracy(self.outline.answers)
