"""The work of a study, as tasks that any process on any machine can be handed.

A task does only what its folder lacks, so running one twice is harmless. Local runs and Slurm
jobs are given the same tasks, and the tasks never depend on how many workers there are.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, groupby
from pathlib import Path
from typing import Any, Literal

from twinlens.dyck.splits import EVALUATION, Split
from twinlens.stats.mantel import FEWEST_MODELS
from twinlens.study.config import Config, Member
from twinlens.study.folder import RunFolder, read_json

MOST_STACKED = 8
RANKED_PARTS = 7
_OVERHEAD = 40_000
"""A token costs a model about as much as this many more weights would. Used only to order the
work and to weigh progress."""


@dataclass(frozen=True)
class Train:
    """Train one model, or a kin's seeds stacked, and score each checkpoint."""

    models: Sequence[str]

    def __str__(self) -> str:
        return ", ".join(self.models)

    def cost(self, config: Config) -> float:
        member = config.members[self.models[0]]
        return len(self.models) * (member.steps + 1) * (member.plan.parameters + _OVERHEAD)


@dataclass(frozen=True)
class Compare:
    """Score pairs of models at one step on one split: seeds of one kin, or models across kins.

    The leaderboard's extra measures are taken on all pairs, in several parts.
    """

    models: Sequence[str]
    pairs: Literal["seeds", "across", "all"]
    step: int
    split: Split
    part: int = 0

    def __str__(self) -> str:
        return f"{self.models[0]} and others at step {self.step:,} on {self.split}"

    def is_last(self, config: Config) -> bool:
        return self.step == config.training.steps

    def has_statistics(self, config: Config) -> bool:
        """Whether its scores get intervals, floors and warnings."""
        return self.is_last(config) and self.pairs == "seeds"

    def in_full(self, config: Config) -> bool:
        """The last step gets every measure and sentence. So does step 0, which is its floor."""
        return self.step == 0 or self.is_last(config)

    def sentences(self, config: Config) -> int | None:
        return None if self.in_full(config) else config.analysis.earlier_sentences

    def model_pairs(self, config: Config) -> list[tuple[str, str]]:
        kin = {name: config.members[name].kin for name in self.models}
        return [
            (a, b)
            for a, b in combinations(self.models, 2)
            if self.pairs == "all" or (kin[a] == kin[b]) == (self.pairs == "seeds")
        ]

    def cost(self, config: Config) -> float:
        sentences = min(self.sentences(config) or 2**62, config.data.eval_sentences)
        size = sum(config.members[name].plan.parameters + _OVERHEAD for name in self.models)
        return sentences * size * (EVALUATION.index(self.split) + 1) * (1 + self.is_last(config))

    def result(self, folder: RunFolder) -> Path:
        """Results on the same rows sit side by side, where a grown study can reuse them."""
        config = folder.config
        rows = f"{self.sentences(config) or 'all'}-of-{config.data.eval_sentences}"
        asked = [asdict(self), self.is_last(config), config.analysis.model_dump(exclude={"memory"})]
        name = hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]
        return folder.path / "analysis" / f"{self.split}-{self.step}-{rows}" / f"{name}.json"


@dataclass(frozen=True)
class Trial:
    """Time a little of one model's work, for `--dry-run`. It writes nothing."""

    model: str

    def __str__(self) -> str:
        return self.model

    def cost(self, config: Config) -> float:
        return config.members[self.model].plan.parameters + 25 * _OVERHEAD


Task = Train | Compare | Trial


def to_message(task: Task) -> dict[str, Any]:
    return {"task": type(task).__name__, **asdict(task)}


def from_message(message: dict[str, Any]) -> Task:
    kinds: dict[str, type[Task]] = {"Train": Train, "Compare": Compare, "Trial": Trial}
    return kinds[message.pop("task")](**message)


def kins(members: Sequence[Member]) -> list[list[Member]]:
    return [list(seeds) for _, seeds in groupby(members, key=lambda member: member.kin)]


def training(members: Sequence[Member], *, stacked: bool) -> list[Train]:
    """One small model cannot keep a GPU busy, so there a kin's seeds are `stacked`."""
    size = MOST_STACKED if stacked else 1
    return [
        Train([member.name for member in seeds[start : start + size]])
        for seeds in kins(members)
        for start in range(0, len(seeds), size)
    ]


def comparisons(config: Config, members: Sequence[Member]) -> list[Compare]:
    """What a study compares among these models, in the order of its table."""
    analysis, last = config.analysis, config.training.steps
    groups = kins(members)
    tasks = []
    for step in max((member.checkpoints for member in members), key=len, default=()):
        if step not in (0, last) and not analysis.earlier_measures:
            continue
        for split in EVALUATION:
            for seeds in (group for group in groups if len(group) > 1):
                tasks.append(Compare([member.name for member in seeds], "seeds", step, split))
            if len(groups) > 1 and (step == last or analysis.earlier_pairs == "all"):
                tasks.append(Compare([member.name for member in members], "across", step, split))
    if analysis.ranked_measures and len(members) >= FEWEST_MODELS and any(m.steps for m in members):
        names = [member.name for member in members]
        tasks += [Compare(names, "all", last, "in_distribution", n) for n in range(RANKED_PARTS)]
    return tasks


def comparable(folder: RunFolder) -> list[Member]:
    """The models that are ready to be compared."""
    return [member for member in folder.config.members.values() if folder.finished(member)]


def missing_comparisons(folder: RunFolder) -> list[Compare]:
    tasks = comparisons(folder.config, comparable(folder))
    return [task for task in tasks if read_json(task.result(folder)) is None]
