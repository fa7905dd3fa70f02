"""A study's settings, the models that they describe, and the checks that they make sense together.
`presets/paper.toml` has the values that a study starts from.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import groupby, product
from typing import Any, Self

from pydantic import (
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from twinlens.errors import InputError
from twinlens.lab.models.blueprint import SEES_FUTURE, Blueprint, UserNetwork
from twinlens.lab.study import sweep as sweeping
from twinlens.lab.study.conditions import condition_of
from twinlens.lab.study.config_sections import (
    MAX_MODELS,
    Analysis,
    Models,
    Shape,
    Slurm,
    Training,
    settings_of,
)
from twinlens.lab.tasks import catalogue
from twinlens.lab.tasks.base import Data, StudyTask
from twinlens.lab.tasks.outline import Outline
from twinlens.lab.training.recipe import Recipe, checkpoint_steps
from twinlens.support.settings import Section

MAX_NAME = 240


@dataclass(frozen=True)
class Member:
    """One model of the study's population."""

    name: str
    architecture: str
    condition: str
    plan: Blueprint
    seed: int | None
    checkpoints: tuple[int, ...]
    recipe: Recipe
    factors: Mapping[str, Any]
    """Its value of each swept setting, or None where that does not apply to it."""

    @property
    def steps(self) -> int:
        return self.checkpoints[-1]


def by_condition(members: Sequence[Member]) -> list[list[Member]]:
    return [list(seeds) for _, seeds in groupby(members, key=lambda member: member.condition)]


class Config(Section):
    """It is validated with a context: the function that gives `[data]` its task."""

    data: SerializeAsAny[Data]
    models: Models
    training: Training
    sweep: dict[str, Any] = Field(default_factory=dict)
    analysis: Analysis
    slurm: Slurm = Slurm()
    _task: StudyTask = PrivateAttr()

    @field_validator("data", mode="before")
    @classmethod
    def _as_its_task_has_it(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return catalogue.settings_of(table.get("task", catalogue.DEFAULT)).model_validate(table)

    @model_validator(mode="after")
    def _makes_sense(self, info: ValidationInfo) -> Self:
        lists: list[Sized] = [self.models.architectures, self.models.widths, self.models.seeds]
        if (count := math.prod(map(len, [*lists, *self.factors.values()]))) > MAX_MODELS:
            raise InputError(f"That is {count:,} models; the limit is {MAX_MODELS}. List fewer.")
        assert info.context is not None
        self._task = info.context(self.data)
        members = list(self.members.values())
        for member in members:
            _check_model(member, self.outline)
        for key in self.factors:
            _check_factor(key, members)
        if self.training.momentum != Recipe.momentum and "sgd" not in {
            member.recipe.optimiser for member in members
        }:
            raise InputError(_NEEDS_SGD)
        return self

    @property
    def task(self) -> StudyTask:
        return self._task

    @property
    def outline(self) -> Outline:
        return self._task.outline

    @property
    def similarity_sample(self) -> int | None:
        """How many of a split's sentences the last step's similarity is taken on; None for all."""
        most = self.analysis.likeness_sentences
        if most == "all" or (most >= self.data.eval_sentences and not self.data.files):
            return None
        return most

    @cached_property
    def factors(self) -> sweeping.Sweep:
        return sweeping.checked(self.sweep, self.training)

    @cached_property
    def members(self) -> dict[str, Member]:
        """Where a factor does not apply, its values give one model, and that is listed once."""
        members = [each for name in self.models.architectures for each in self._members(name)]
        return {member.name: member for member in members}

    def unswept_shape(self, architecture: str) -> dict[str, Any]:
        """Each setting of an architecture. A user's network has only those that it is given."""
        given = self.models.settings_for(architecture)
        if self.models.family(architecture) == "custom":
            return dict.fromkeys(Shape.model_fields) | given
        return {name: getattr(Blueprint, name) for name in Shape.model_fields} | given

    def _members(self, architecture: str) -> Iterator[Member]:
        if self.models.family(architecture) == "construction":
            plan, recipe = self.task.hand_built(), self._recipe(self.training)
            condition, factors = condition_of(architecture, plan.width), dict.fromkeys(self.factors)
            yield Member(architecture, architecture, condition, plan, None, (0,), recipe, factors)
            return
        usual = {f"training.{name}": value for name, value in self.training}
        usual |= {f"models.{name}": x for name, x in self.unswept_shape(architecture).items()}
        for width, swept in product(
            sorted(self.models.widths), sweeping.combinations(self.factors)
        ):
            values = self._applying(swept, architecture)
            training = self.training.model_copy(update=sweeping.within("training", values))
            plan = self._plan(architecture, width, sweeping.within("models", values))
            steps = tuple(checkpoint_steps(training.steps, training.checkpoints_per_decade))
            unusual = {key: value for key, value in values.items() if value != usual[key]}
            condition = condition_of(architecture, width, unusual)
            factors = {key: values.get(key) for key in self.factors}
            for seed in sorted(self.models.seeds):
                name, recipe = f"{condition}-s{seed}", self._recipe(training)
                yield Member(name, architecture, condition, plan, seed, steps, recipe, factors)

    def _applying(self, swept: Mapping[str, Any], architecture: str) -> dict[str, Any]:
        """Those that bear on this architecture and optimiser. A variant keeps its own settings."""
        values, variant = dict(swept), self.models.variants.get(architecture)
        for name in sweeping.within("models", swept):
            fixed = variant and name in variant.settings
            if fixed or name not in settings_of(self.models.family(architecture)):
                del values[f"models.{name}"]
        if values.get("training.optimiser", self.training.optimiser) != "sgd":
            values.pop("training.momentum", None)
        return values

    def _plan(self, architecture: str, width: int, swept: Mapping[str, Any]) -> Blueprint:
        family, settings = self.models.family(architecture), self.models.settings_for(architecture)
        sizes = (width, len(self.outline.vocabulary), self.data.max_length)
        if family == "custom":
            variant = self.models.variants.get(architecture)
            own = {**(variant.settings if variant else {}), **swept}
            path, offered = self.models.base_of(architecture), tuple(settings.items())
            return Blueprint(family, *sizes, maker=UserNetwork(path, tuple(own.items()), offered))
        return Blueprint(family, *sizes, **{**settings, **swept})

    def _recipe(self, training: Training) -> Recipe:
        settings = training.model_dump(include={field.name for field in fields(Recipe)})
        return Recipe(**settings, on_all_rows=self.outline.trains_on_all)


_NEEDS_SGD = 'training.momentum is for SGD. Set training.optimiser to "sgd", or remove it.'


def _check_factor(key: str, members: Sequence[Member]) -> None:
    if any(member.factors[key] is not None for member in members):
        return
    if key == "training.momentum":
        raise InputError(_NEEDS_SGD)
    raise InputError(
        f"{key} applies to none of models.architectures, or each fixes it. Remove it from [sweep]."
    )


def _check_model(member: Member, outline: Outline) -> None:
    plan = member.plan
    width, heads = plan.width, plan.heads
    if width % heads:
        raise InputError(
            f"{member.architecture} has {heads} heads, which do not divide width {width}. "
            f"Make every one of models.widths a multiple of {heads}."
        )
    if plan.positions == "rotary" and width // heads % 2:
        raise InputError(
            f"Rotary positions turn features in pairs, but at width {width} each head of "
            f"{member.architecture} has {width // heads}. Use a multiple of {2 * heads}."
        )
    if plan.family == "custom" and member.recipe.dropout:
        raise InputError(
            f"training.dropout acts on twinlens's own architectures, and not on "
            f"{member.architecture}. Remove one of the two."
        )
    if plan.family in SEES_FUTURE and outline.name != catalogue.DEFAULT:
        raise InputError(
            f"{member.architecture} reads the whole example, and on {outline.title} that may give "
            "the targets away. Use decoder, rnn or lstm."
        )
    if len(member.name) > MAX_NAME:
        raise InputError(f"The name {member.name} is too long for a folder. Sweep fewer settings.")
