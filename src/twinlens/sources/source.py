"""A subject as the user describes it, before anything is opened."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from twinlens.sources.dialect import Saved
from twinlens.sources.pooling import Pool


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
    saved: Saved | None = None


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing its library: if that is not imported, the value cannot be from it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_hub_model(value: Any) -> bool:
    named = isinstance(value, str) and value.startswith("hf:")
    return named or _is_a(value, "transformers.modeling_utils", "PreTrainedModel")


def is_model(value: Any) -> bool:
    return is_hub_model(value) or _is_a(value, "torch.nn", "Module")


def is_checkpoint(value: Any) -> bool:
    named = isinstance(value, str) and value.startswith("run:")
    return named or _is_a(value, "twinlens.study.network", "Network")
