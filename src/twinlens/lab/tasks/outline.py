"""What a task is, as plain data. A run folder keeps it, so reading one needs no code of the
task's."""

from collections.abc import Sequence
from dataclasses import dataclass

TRAIN = "train"
MAX_LENGTH = 8192
MAX_VOCABULARY = 32_768
SPLIT_NAME = r"[a-z][a-z0-9_-]{0,39}"
"""Safe as a file's name everywhere."""
_SHOWN = 60
"""The most characters of a question, or of its answer, that a worked example shows."""


def worked_example(given: Sequence[str], answer: Sequence[str]) -> str:
    """Tokens that a model reads, and those that it should predict next."""
    before, after = " ".join(given) or "(nothing)", " ".join(answer)
    if len(before) > _SHOWN:
        before = "…" + before[-_SHOWN:]
    if len(after) > _SHOWN:
        after = after[:_SHOWN] + "…"
    return f"Given: {before}    Target: {after}"


@dataclass(frozen=True)
class Split:
    """One of the sets that models are tested on."""

    meaning: str
    """What it holds, as a sentence's fragment."""
    phrase: str
    """How a sentence names it after "on", as in "on unseen depths"."""
    mean_rows: float
    """Roughly, for estimates of memory and time."""


@dataclass(frozen=True)
class Outline:
    name: str
    """As `data.task` gives it."""
    title: str
    description: str
    """For a reader who does not know the task."""
    example: str
    """A whole one, as the task reads it."""
    vocabulary: list[str]
    """The start token comes first."""
    answers: list[int]
    """The tokens among which a prediction is chosen."""
    scoring: str
    """What accuracy counts, in a sentence."""
    mean_rows: float
    """Of a training example."""
    splits: dict[str, Split]
    """All but `train`, unless there is no other."""
    familiar: str
    """The in-distribution split, which is most like training. Run folders store this name."""
    learned_on: str
    """The split whose accuracy says whether a model has learned the task."""
    shifted: str
    """The out-of-distribution split, on which a study asks whether models agree."""
    trains_on_all: bool = False
    """Whether the loss counts every row, and not only those that are scored."""
    worked_example: str = ""
    """What is asked in one example, and its answer."""

    @property
    def stored_splits(self) -> list[str]:
        return list(dict.fromkeys([TRAIN, *self.splits]))

    def phrase(self, split: str) -> str:
        return self.splits[split].phrase
