"""The work of a study, as jobs that any process on any machine can be handed.

A job does only what its folder lacks, so running one twice is harmless. Local runs and Slurm
jobs are given the same jobs, and the jobs never depend on how many workers there are.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

from twinlens.errors import listing
from twinlens.lab.analysis.plan import Compare, comparisons
from twinlens.lab.models.size import token_cost
from twinlens.lab.study.config import Config, Member, by_condition
from twinlens.lab.study.folder import RunFolder

MOST_STACKED = 8


@dataclass(frozen=True)
class Train:
    """Train one model, or a condition's seeds stacked, and score each checkpoint."""

    models: Sequence[str]

    def __str__(self) -> str:
        return ", ".join(self.models)

    def cost(self, config: Config) -> float:
        member = config.members[self.models[0]]
        return len(self.models) * (member.steps + 1) * token_cost(member.plan)


@dataclass(frozen=True)
class TrainFused:
    """Train all these models with the fused step. Others analyse each checkpoint meanwhile."""

    models: Sequence[str]
    card: str
    device: str

    def __str__(self) -> str:
        return listing(self.models)

    def cost(self, config: Config) -> float:
        return sum(Train([name]).cost(config) for name in self.models)


@dataclass(frozen=True)
class Score:
    """Measure the accuracy of one checkpoint."""

    model: str
    step: int

    def __str__(self) -> str:
        return f"{self.model} at step {self.step:,}"

    def cost(self, config: Config) -> float:
        splits = config.outline.splits.values()
        rows = config.analysis.earlier_sentences * sum(split.mean_rows for split in splits)
        return rows * token_cost(config.members[self.model].plan)


@dataclass(frozen=True)
class Answer:
    """Run one model's last checkpoint on the whole of a split, and store its answers."""

    model: str
    split: str

    def __str__(self) -> str:
        return f"{self.model} on {self.split}"

    def cost(self, config: Config) -> float:
        rows = config.data.eval_sentences * config.outline.splits[self.split].mean_rows
        return rows * token_cost(config.members[self.model].plan)


@dataclass(frozen=True)
class FusedTrial:
    """Time a few fused steps of all the models, for `--dry-run`."""

    device: str

    def __str__(self) -> str:
        return "The fused step"

    def cost(self, config: Config) -> float:
        return 10**6


@dataclass(frozen=True)
class Trial:
    """Time a little of one model's work, for `--dry-run`. It writes nothing."""

    model: str
    with_training: bool = True

    def __str__(self) -> str:
        return self.model

    def cost(self, config: Config) -> float:
        return token_cost(config.members[self.model].plan) + 10**6  # compiling is most of it


Job = Train | TrainFused | Score | Answer | Compare | Trial | FusedTrial


def to_message(job: Job) -> dict[str, Any]:
    return {"job": type(job).__name__, **asdict(job)}


def from_message(message: dict[str, Any]) -> Job:
    kinds: dict[str, type[Job]] = {kind.__name__: kind for kind in get_args(Job)}
    return kinds[message.pop("job")](**message)


def training(members: Sequence[Member], *, stacked: bool) -> list[Train]:
    """One small model cannot keep a GPU busy, so there a condition's seeds are `stacked`."""
    size = MOST_STACKED if stacked else 1
    return [
        Train([member.name for member in seeds[start : start + size]])
        for seeds in by_condition(members)
        for start in range(0, len(seeds), size)
    ]


def _sound(folder: RunFolder) -> list[Member]:
    return [each for each in folder.config.members.values() if folder.diverged_at(each) is None]


def meanwhile(folder: RunFolder, step: int) -> list[Score | Compare]:
    """The analysis of a step that the models have just passed, but for those that end there."""
    config = folder.config

    def has_reached(member: Member) -> bool:
        return folder.checkpoint(member, min(step, member.steps)).exists()

    members = [member for member in _sound(folder) if has_reached(member)]
    scores = [Score(m.name, step) for m in members if step in m.checkpoints[:-1]]
    pairs = [job for job in comparisons(config, members) if job.step == step]
    pairs = [job for job in pairs if not (job.is_last(config) or job.result(folder).exists())]
    return [*scores, *pairs]


def missing_scores(folder: RunFolder) -> list[Score | Answer]:
    """Of the models that are trained."""
    jobs: list[Score | Answer] = []
    for member in _sound(folder):
        if set(member.checkpoints) <= folder.saved(member, "step").keys():
            steps = () if folder.finished(member) else member.checkpoints
            jobs += [Score(member.name, step) for step in steps]
            splits = [
                each for each in folder.answers(member) if not folder.has_answered(member, each)
            ]
            jobs += [Answer(member.name, split) for split in splits]
    return jobs
