"""A study's settings, and the checks that they make sense together. `presets/paper.toml` has
the values that a study starts from.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from twinlens.errors import InputError, unknown
from twinlens.lab.models.blueprint import (
    RECURRENT,
    Blueprint,
    Family,
    Norm,
    Positions,
    construction_width,
)
from twinlens.lab.study.conditions import condition_of
from twinlens.lab.tasks.dyck.language import MAX_LENGTH, MAX_TYPES
from twinlens.lab.tasks.dyck.splits import Language, Split
from twinlens.lab.training.recipe import EngineName, LossAverage, Products, Recipe, checkpoint_steps

FAMILIES: tuple[Family, ...] = get_args(Family)
MAX_MODELS = 500


def _distinct(values: list[Any]) -> list[Any]:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"lists {repeated[0]!r} twice. List each once.")
    return values


Seed = Annotated[int, Field(ge=0, lt=2**32)]
Sentences = Annotated[int, Field(ge=1, le=100_000_000)]
Listed = Field(min_length=1, max_length=MAX_MODELS)
Once = AfterValidator(_distinct)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Data(Section):
    bracket_types: int = Field(ge=2, le=MAX_TYPES)
    max_depth: int = Field(ge=1, le=1000)
    deep_max_depth: int = Field(ge=2, le=2000)
    max_length: int = Field(ge=4, le=MAX_LENGTH)
    train_sentences: Sentences
    eval_sentences: Sentences
    seed: Seed
    files: dict[Split, str] = {}

    @property
    def language(self) -> Language:
        return Language(
            self.bracket_types, self.max_depth, self.deep_max_depth, self.max_length, self.seed
        )

    @model_validator(mode="after")
    def _deep_split_is_possible(self) -> Self:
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


class Shape(Section):
    """Settings of an architecture. One that is left out has the paper's value."""

    layers: int | None = Field(default=None, ge=1, le=64)
    heads: int | None = Field(default=None, ge=1, le=256)
    mlp_ratio: int | None = Field(default=None, ge=1, le=64)
    norm: Norm | None = None
    tied_embeddings: bool | None = None
    positions: Positions | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(Shape.model_fields), exclude_none=True)


def _settings_of(family: Family) -> set[str]:
    if family == "construction":
        return set()
    return {"layers", "tied_embeddings"} if family in RECURRENT else set(Shape.model_fields)


class Variant(Shape):
    architecture: Family


class Models(Shape):
    architectures: Annotated[list[str], Listed, Once]
    widths: Annotated[list[Annotated[int, Field(ge=2, le=16_384)]], Listed, Once]
    seeds: Annotated[list[Seed], Listed, Once]
    variants: dict[str, Variant] = {}

    def family(self, architecture: str) -> Family:
        if architecture in self.variants:
            return self.variants[architecture].architecture
        if architecture not in FAMILIES:
            raise unknown("architecture", architecture, [*FAMILIES, *self.variants])
        return architecture

    def settings_for(self, architecture: str) -> dict[str, Any]:
        """Those of `[models]` that apply to its family, then the variant's own."""
        applies = _settings_of(self.family(architecture))
        own = self.variants[architecture].settings if architecture in self.variants else {}
        return {key: value for key, value in self.settings.items() if key in applies} | own

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        for name, variant in self.variants.items():
            if name in FAMILIES or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
                raise InputError(
                    f"{name!r} cannot name a variant. Use up to 40 small letters, digits, _ and -, "
                    "starting with a letter, and not the name of a built-in architecture."
                )
            if odd := sorted(variant.settings.keys() - _settings_of(variant.architecture)):
                raise InputError(
                    f"models.variants.{name}.{odd[0]} does not apply to {variant.architecture}. "
                    "Remove it."
                )
        usable = {key for name in self.architectures for key in _settings_of(self.family(name))}
        if odd := sorted(self.settings.keys() - usable):
            raise InputError(
                f"models.{odd[0]} does not apply to {' or '.join(self.architectures)}. Remove it."
            )
        if (count := len(self.architectures) * len(self.widths) * len(self.seeds)) > MAX_MODELS:
            raise InputError(f"That is {count:,} models; the limit is {MAX_MODELS}. List fewer.")
        return self


class Training(Section):
    steps: int = Field(ge=1, le=100_000_000)
    batch_size: int = Field(ge=1, le=65_536)
    warmup_steps: int = Field(ge=1, le=100_000_000)
    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    clip_norm: float = Field(gt=0)
    loss_average: LossAverage
    products: Products = "float32"
    engine: EngineName = "jax"
    checkpoints_per_decade: int = Field(ge=1, le=100)

    @property
    def recipe(self) -> Recipe:
        return Recipe(**self.model_dump(exclude={"steps", "checkpoints_per_decade", "engine"}))


class Analysis(Section):
    measures: Annotated[list[str], Listed, Once]
    components: Literal["matching", "all"] | Annotated[list[str], Listed]
    intervals: bool | Literal["all"]
    floors: bool
    sample: int = Field(ge=3, le=100_000)
    memory: str
    earlier_measures: Annotated[list[str], Once]
    earlier_pairs: Literal["seeds", "all"]
    earlier_sentences: Sentences
    role_measures: Annotated[list[str], Once] = []
    stitched: Annotated[list[str], Listed] = ["final"]
    ranked_measures: Literal["all"] | Annotated[list[str], Once] = []


Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.,:-]+$")]
"""Safe to write into a batch script as it is."""


class Slurm(Section):
    partition: Word | None = None
    account: Word | None = None
    time: int = Field(default=240, ge=1, description="minutes")
    memory: Annotated[str, Field(pattern=r"^\d+[KMGT]?B?$")] | None = None
    cpus: int = Field(default=1, ge=1)
    gpus: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class Member:
    """One model of the study's population."""

    name: str
    architecture: str
    plan: Blueprint
    seed: int | None
    checkpoints: tuple[int, ...]
    recipe: Recipe

    @property
    def steps(self) -> int:
        return self.checkpoints[-1]

    @property
    def condition(self) -> str:
        return condition_of(self.architecture, self.plan.width)


def by_condition(members: Sequence[Member]) -> list[list[Member]]:
    return [list(seeds) for _, seeds in groupby(members, key=lambda member: member.condition)]


class Config(Section):
    data: Data
    models: Models
    training: Training
    analysis: Analysis
    slurm: Slurm = Slurm()

    @cached_property
    def members(self) -> dict[str, Member]:
        members = [each for name in self.models.architectures for each in self._members(name)]
        return {member.name: member for member in members}

    def _members(self, architecture: str) -> list[Member]:
        data, family = self.data, self.models.family(architecture)
        language = (data.bracket_types, data.max_length, data.deep_max_depth)
        if family == "construction":
            width = construction_width(data.bracket_types, data.deep_max_depth)
            plan = Blueprint(family, width, *language)
            return [Member(architecture, architecture, plan, None, (0,), self.training.recipe)]
        steps = tuple(checkpoint_steps(self.training.steps, self.training.checkpoints_per_decade))
        settings = self.models.settings_for(architecture)
        return [
            Member(
                f"{condition_of(architecture, width)}-s{seed}",
                architecture,
                Blueprint(family, width, *language, **settings),
                seed,
                steps,
                self.training.recipe,
            )
            for width in sorted(self.models.widths)
            for seed in sorted(self.models.seeds)
        ]

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        for member in self.members.values():
            width, heads = member.plan.width, member.plan.heads
            if width % heads:
                raise InputError(
                    f"{member.architecture} has {heads} heads, which do not divide width {width}. "
                    f"Make every one of models.widths a multiple of {heads}."
                )
            if member.plan.positions == "rotary" and width // heads % 2:
                raise InputError(
                    f"Rotary positions turn features in pairs, but at width {width} each head of "
                    f"{member.architecture} has {width // heads}. Use a multiple of {2 * heads}."
                )
        return self
