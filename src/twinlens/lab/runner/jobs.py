"""The work of a study, as jobs that any process on any machine can be handed.

A job does only what its folder lacks, so running one twice is harmless. Local runs and Slurm
jobs are given the same jobs, and the jobs never depend on how many workers there are.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

from twinlens.errors import listing
from twinlens.lab.analysis.plan import Compare
from twinlens.lab.models.size import token_cost
from twinlens.lab.study.config import Config, Member, by_condition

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
    """Train all these models with the fused step. Each checkpoint then becomes a `Score`."""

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
        return token_cost(config.members[self.model].plan)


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


Job = Train | TrainFused | Score | Compare | Trial | FusedTrial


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
