"""The tables of a study file, but for `[data]`, which belongs to its task, and `[sweep]`."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from twinlens.errors import InputError, unknown
from twinlens.lab.models.blueprint import RECURRENT, Family, Norm, Positions
from twinlens.lab.training.recipe import EngineName, LossAverage, Optimiser, Products
from twinlens.support.imports import is_import_path
from twinlens.support.settings import Count, Section, Seed

FAMILIES: tuple[Family, ...] = tuple(name for name in get_args(Family) if name != "custom")
MAX_MODELS = 500


def _distinct(values: list[Any]) -> list[Any]:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"lists {repeated[0]!r} twice. List each once.")
    return values


def _count_or_all(value: Any) -> Any:
    if value != "all" and not (type(value) is int and value > 0):
        raise ValueError(f'should be a whole number above 0, or "all"; found {value!r}.')
    return value


Listed = Field(min_length=1, max_length=MAX_MODELS)
Once = AfterValidator(_distinct)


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


def settings_of(family: Family) -> set[str]:
    if family == "construction":
        return set()
    return {"layers", "tied_embeddings"} if family in RECURRENT else set(Shape.model_fields)


def _family(name: str, others: Iterable[str] = ()) -> Family:
    if is_import_path(name):
        return "custom"
    if name not in FAMILIES:
        raise unknown("architecture", name, [*FAMILIES, *others, "MODULE.CLASS"])
    return name


class Variant(Shape):
    architecture: str


class Models(Shape):
    architectures: Annotated[list[str], Listed, Once]
    widths: Annotated[list[Annotated[int, Field(ge=2, le=16_384)]], Listed, Once]
    seeds: Annotated[list[Seed], Listed, Once]
    variants: dict[str, Variant] = {}

    def base_of(self, architecture: str) -> str:
        """A variant's own architecture, or any other name as it is."""
        variant = self.variants.get(architecture)
        return variant.architecture if variant else architecture

    def family(self, architecture: str) -> Family:
        variants = () if architecture in self.variants else self.variants
        return _family(self.base_of(architecture), variants)

    def settings_for(self, architecture: str) -> dict[str, Any]:
        """Those of `[models]` that apply to its family, then the variant's own."""
        applies = settings_of(self.family(architecture))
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
            if odd := sorted(variant.settings.keys() - settings_of(self.family(name))):
                raise InputError(
                    f"models.variants.{name}.{odd[0]} does not apply to {variant.architecture}. "
                    "Remove it."
                )
        usable = {key for name in self.architectures for key in settings_of(self.family(name))}
        if odd := sorted(self.settings.keys() - usable):
            raise InputError(
                f"models.{odd[0]} does not apply to {' or '.join(self.architectures)}. Remove it."
            )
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
    optimiser: Optimiser = "adamw"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    engine: EngineName = "jax"
    checkpoints_per_decade: int = Field(ge=1, le=100)


class Analysis(Section):
    measures: Annotated[list[str], Listed, Once]
    components: Literal["matching", "all"] | Annotated[list[str], Listed]
    intervals: bool | Literal["all"]
    floors: bool
    sample: int = Field(ge=3, le=100_000)
    memory: str
    earlier_measures: Annotated[list[str], Once]
    earlier_pairs: Literal["seeds", "all"]
    earlier_sentences: Count
    likeness_sentences: Annotated[int | Literal["all"], BeforeValidator(_count_or_all)] = "all"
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
