"""A subject as the user describes it, before anything is opened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any, Literal

from twinlens.lens.components import Outputs, TableKind
from twinlens.lens.io.dialect import TextOptions
from twinlens.lens.io.features import ColumnChoice
from twinlens.lens.pooling import Pool
from twinlens.support.text import TextFile

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
"""Those that llama.cpp's programs offer for their keys and values."""


@dataclass(frozen=True)
class Source:
    """`twinlens.subject` explains the fields."""

    value: Any = field(repr=False)
    layers: tuple[str, ...] | None = None
    pool: Pool | None = None
    forward: Callable[[Any, Any], Any] | None = None
    mask: Callable[[Any], Any] | str | None = None
    feature_axis: int | None = None
    tokenizer: Any = None
    saved: TextOptions | None = None
    encoding: str | None = None
    columns: ColumnChoice | None = None
    outputs: Outputs | None = None
    prefix: str | None = None
    kind: TableKind | None = None
    dtype: Any = None
    device: Any = None
    batch_size: int | None = None
    corpus_prefix: str | None = None
    cache_type: CacheType | None = None


@dataclass(frozen=True)
class Shared:
    """What is said of all the subjects at once. `compare` explains the fields."""

    inputs: Any = None
    column: str | None = None
    labels: Any = None
    groups: Any = None
    drop_first: bool | None = None
    seed: int = 0
    fit_inputs: Any = None
    generate: bool | int = False
    every_row: bool = False
    """Whether the opening of each text has rows too, as `capture` wants."""
    final_outputs: bool = False
    """Whether what a model makes of its last hidden state is a component too, as `check` wants."""
    allowed: frozenset[str] | None = None
    """In a check, the differences in parity that are deliberate. Outside one, None."""
    memory: int | None = None
    by: Mapping[str, Any] | None = None
    cuts: Mapping[str, Sequence[float]] | None = None
    """These two are by name, as `sources/properties.py` sets them."""
    encoding: str | None = None

    def with_files(self, encoding: str | None) -> "Shared":
        """With each path as a `TextFile`, which is how the readers take it."""
        given = {name: getattr(self, name) for name in ("inputs", "labels", "groups", "fit_inputs")}
        paths = {name: x for name, x in given.items() if isinstance(x, str | PathLike)}
        files: dict[str, Any] = {name: TextFile(path, encoding) for name, path in paths.items()}
        return replace(self, **files, encoding=encoding)


def as_source(value: Any, defaults: Source) -> Source:
    """The subject's own options, with the comparison's for those that it leaves out."""
    own = value if isinstance(value, Source) else Source(value)
    unset = [f.name for f in fields(Source)[1:] if getattr(own, f.name) is None]
    return replace(own, **{name: getattr(defaults, name) for name in unset})
