"""Studying a `Task`: ours or a user's, and checked as if it were a user's."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from twinlens.errors import InputError, first_line, unknown
from twinlens.lab.tasks.base import Data, Marked, Splits, StudyTask
from twinlens.lab.tasks.examples import Examples
from twinlens.lab.tasks.flipflop import FlipFlop
from twinlens.lab.tasks.interface import Task
from twinlens.lab.tasks.outline import (
    MAX_VOCABULARY,
    SPLIT_NAME,
    TRAIN,
    Outline,
    Split,
    worked_example,
)
from twinlens.support.imports import imported
from twinlens.support.randomness import stream
from twinlens.support.tables import TEXT_COLUMNS

BUILT_IN = {"flipflop": FlipFlop}
FEW = 50
"""Examples to draw for a first look at a task."""
_TAKEN = {"width", "seed", "step", "accuracy", "scored", "value", *TEXT_COLUMNS}


class DrawnData(Data):
    shifted: str | None = None

    @model_validator(mode="after")
    def _has_no_files(self) -> Self:
        if self.files:
            raise InputError(
                f"{self.task} draws its own examples. Remove [data.files], or set data.task to "
                '"tokens".'
            )
        return self


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        kind = type(error).__name__
        raise InputError(f"The task {name} failed with {kind}: {first_line(error)}.") from error


def _instance(data: Data) -> Task:
    kind = BUILT_IN.get(data.task) or imported(data.task, "task")
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise InputError(f"{data.task} is not a task. Make it a subclass of twinlens.Task.")
    with _blaming(data.task):
        return kind(data.max_length)


def _draws(task: Task, data: Data, split: str, count: int) -> Iterator[Sequence[str]]:
    rng = stream(f"data {split}", data.seed)
    for _ in range(count):
        with _blaming(data.task):
            tokens = task.draw(split, rng)
            if isinstance(tokens, str):
                raise InputError(f"{data.task}.draw gave one string. Return a list of tokens.")
            words = [str(token) for token in tokens]
        yield words


def _check(task: Task, name: str) -> None:
    words, answers = list(task.vocabulary), list(task.answers or task.vocabulary)
    plain = all(isinstance(word, str) and word.split() == [word] for word in words)
    if not plain or len(set(words)) < len(words) or not 2 <= len(words) < MAX_VOCABULARY:
        raise InputError(
            f"{name}.vocabulary must list from 2 to {MAX_VOCABULARY - 1:,} different strings, none "
            "with a space in it."
        )
    if len(set(answers)) < 2 or not set(answers) <= set(words):
        raise InputError(f"{name}.answers must list two or more tokens of its vocabulary.")
    named = isinstance(task.splits, Mapping) and set(task.splits) - {TRAIN}
    if not named or not all(re.fullmatch(SPLIT_NAME, str(split)) for split in named):
        raise InputError(
            f"{name}.splits must say what each test split holds, as in {{'longer': 'twice as "
            "long'}. Name them with small letters, digits, _ and -."
        )


def _worked(task: Task, words: Sequence[str]) -> str:
    """The example up to its last scored token."""
    try:
        last = int(np.flatnonzero(task.scored(words))[-1])
        return worked_example(words[:last], [words[last]])
    except Exception:  # `mark` reports a faulty `scored`, and names the example
        return ""


def outline_of(data: DrawnData) -> Outline:
    """This imports the task's code, and draws a few examples."""
    task = _instance(data)
    _check(task, data.task)
    names = [split for split in task.splits if split != TRAIN]
    if data.shifted not in (None, *names):
        raise unknown("split in data.shifted:", data.shifted, names)
    few = {split: list(_draws(task, data, split, FEW)) for split in (TRAIN, *names)}
    rows = {split: float(np.mean([len(each) for each in drawn])) for split, drawn in few.items()}
    vocabulary, answers = ["START", *task.vocabulary], set(task.answers or task.vocabulary)
    built_in, shortest = data.task in BUILT_IN, min(few[TRAIN], key=len)
    example = list("w1i0r1w0i1i1r0") if built_in else shortest
    return Outline(
        name=data.task,
        title="the flip-flop task" if built_in else f"the task {type(task).__name__}",
        description=" ".join(inspect.cleandoc(type(task).__doc__ or "").split()),
        example=" ".join(example),
        vocabulary=vocabulary,
        answers=[n for n, word in enumerate(vocabulary) if n and word in answers],
        scoring="How often the right bit is the likelier after a read."
        if built_in
        else "How often the right token is the likeliest, at the positions that the task scores.",
        mean_rows=rows[TRAIN],
        splits={n: Split(str(task.splits[n]), f"the {n} split", rows[n]) for n in names},
        familiar=names[0],
        learned_on=names[0],
        shifted=data.shifted or names[-1],
        worked_example=_worked(task, example),
    )


class DrawnTask(StudyTask):
    """Its code is imported only to draw examples or to read new ones, and only if `trusted`."""

    def __init__(self, data: Data, outline: Outline, *, trusted: bool) -> None:
        super().__init__(data, outline)
        self._trusted = trusted or data.task in BUILT_IN

    @cached_property
    def _task(self) -> Task:
        if not self._trusted:
            raise InputError(
                f"can be scored only by the code of {self.data.task}. If you trust the run folder, "
                "open the checkpoint with trust_code=True (--trust-code). Or name a stored split."
            )
        return _instance(self.data)

    def draw(self, split: str, count: int, made: Splits) -> Examples:
        drawn = enumerate(_draws(self._task, self.data, split, count), start=1)
        named = ((f"Example {n} of {self.data.task}'s {split} split", words) for n, words in drawn)
        return self._encode(named, self.data.max_length)

    def _may_overlap(self, split: str) -> bool:
        """A task with few possible examples can be learned by heart."""
        return self.data.task not in BUILT_IN

    def still_draws(self, split: str, stored: Examples) -> bool:
        before = self.to_arrays(stored[:FEW])
        now = self.to_arrays(self.draw(split, min(FEW, len(stored)), {}))
        return now.keys() == before.keys() and all(np.array_equal(now[n], before[n]) for n in now)

    def mark(self, words: Sequence[str]) -> Marked:
        task = self._task
        with _blaming(self.data.task):
            scored, breakdowns = np.asarray(task.scored(words)), dict(task.breakdowns(words))
        if scored.shape != (len(words),) or not np.isin(scored, (0, 1)).all():
            raise InputError("needs one True or False for each token. Correct the task's scored().")
        if not scored.any():
            raise InputError("has no token that is scored. Give every example one.")
        for place in np.flatnonzero(scored).tolist():
            if words[place] not in self._answers:
                raise InputError(
                    f"scores {words[place]!r} (token {place + 1}), which is not among the task's "
                    "`answers`. Correct it, or add it there."
                )
        return Marked(
            scored.astype(bool).tolist(),
            {name: _breakdown(name, values, len(words)) for name, values in breakdowns.items()},
        )

    @cached_property
    def _answers(self) -> set[str]:
        return {self.outline.vocabulary[number] for number in self.outline.answers}


def _breakdown(name: Any, given: Any, tokens: int) -> list[int]:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", str(name)) or name in _TAKEN:
        raise InputError(
            f"has a breakdown named {name!r}, which cannot name a column. Use small letters, "
            "digits and _, and no name that a table already has."
        )
    values = np.asarray(given)
    if values.shape != (tokens,) or values.dtype.kind not in "biu" or np.abs(values).max() >= 2**31:
        raise InputError(f"needs one whole number for each token in the breakdown {name}. Give it.")
    return list(values.astype(int).tolist())
