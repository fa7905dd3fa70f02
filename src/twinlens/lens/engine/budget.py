"""What a comparison is told besides its subjects, and how it shares out its memory."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import psutil

from twinlens.errors import InputError
from twinlens.lens.backends.base import release
from twinlens.lens.subjects import Subject
from twinlens.support.sizes import in_bytes

SAMPLE = 4000
"""Measures on rows take a sample when there are more rows than this."""
WORKING_BYTES = 2 * 10**9
"""The budget beside the models' weights, unless the user sets one."""

Progress = Callable[[float], None]
"""It is told what share of some work is done."""


@dataclass(frozen=True)
class Settings:
    memory: int | None = None
    seed: int = 0
    sample: int = SAMPLE
    permutations: int = 0
    drop_first: bool | None = None
    """None leaves a first position out of similarity scores if it dominates."""
    inspect_rows: bool = True
    """Whether to look at single rows, for warnings and disagreements."""
    reference: str | None = None
    """The subject that another is checked against. Where its best scores tie, either is right."""


def unwatched(share: float) -> None:
    """The `Progress` that nobody is shown."""


def part_of(progress: Progress, number: int, count: int) -> Progress:
    """For one of several equal steps."""
    return lambda share: progress((number + share) / count)


@dataclass(frozen=True)
class Budget:
    together: bool
    """Whether all the models' weights can be in memory at once."""
    weights: int
    """What those that are in memory at once take."""
    limit: int | None
    reserved: int = 0
    """What the largest single piece of work needs."""

    @staticmethod
    def of(subjects: Mapping[str, Subject], limit: int | None, *, at_once: int | None) -> "Budget":
        """`at_once` is how many models the work needs together; None if it needs them all."""
        infos = sorted((each.info for each in subjects.values()), key=lambda x: x.weight_bytes)
        total = sum(info.weight_bytes for info in infos)
        most = 0.75 * limit if limit else psutil.virtual_memory().available / 2
        if at_once is None or total <= most:
            return Budget(True, total, limit)
        # Modules that the user holds are in memory whatever is done, and count a pair at a time.
        held = [info.weight_bytes for info in infos if not info.releasable]
        named = [info.weight_bytes for info in infos if info.releasable]
        return Budget(not named, sum(held[-2:]) + sum(named[-at_once:]), limit)

    @property
    def half(self) -> int:
        """Of what the weights leave. One half keeps activations, and the other is to work in."""
        if self.limit:
            return max(0, self.limit - self.weights) // 2
        return min(WORKING_BYTES, psutil.virtual_memory().available) // 2

    @property
    def for_storing(self) -> int:
        """The half that keeps activations, less whatever the work needs beyond its own half."""
        return min(self.half, max(0, 2 * self.half - self.reserved)) if self.limit else self.half

    def require(self, size: float, work: str, fix: str) -> None:
        """Refuse work that cannot fit even alone. With no limit, it may take all that is free."""
        needed = size + self.weights if self.limit else size
        if needed > (most := self.limit or psutil.virtual_memory().available):
            raise InputError(
                f"{work} needs about {in_bytes(needed)}, and the budget is {in_bytes(most)}. "
                f"Raise memory, or {fix}."
            )

    def keep_only(self, subjects: Mapping[str, Subject], needed: Collection[str]) -> None:
        """Make room for these models, if all do not fit."""
        if not self.together:
            for name in subjects.keys() - set(needed):
                release(subjects[name].backend)
