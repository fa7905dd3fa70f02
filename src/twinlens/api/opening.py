"""From what a user passes to subjects, and the rows that they share."""

from collections.abc import Mapping
from typing import Any

from twinlens.errors import InputError
from twinlens.lens.sources.models.adapters import is_model, open_models
from twinlens.lens.sources.models.setup import Setup
from twinlens.lens.sources.opening import open_arrays
from twinlens.lens.sources.source import Shared, Source
from twinlens.lens.subjects import Opened, Runnable


def is_checkpoint(value: Any) -> bool:
    return isinstance(value, Runnable) or (isinstance(value, str) and value.startswith("run:"))


def open_subjects(
    sources: Mapping[str, Source], shared: Shared, *, as_outputs: bool = False
) -> Opened:
    """With `as_outputs`, a subject that is a single array is taken to be its output scores."""
    kinds = {(is_model(s.value), is_checkpoint(s.value)): name for name, s in sources.items()}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{first} and {second} are different kinds of subject, so their rows cannot be lined "
            "up. Use twinlens.capture to turn a model into arrays, and compare those."
        )
    ((models, checkpoints),) = kinds
    if checkpoints:
        from twinlens.lab.analysis.opening import open_checkpoints  # only these need JAX

        return open_checkpoints(sources, shared)
    if models:
        return Setup(open_models(sources), shared).opened
    return open_arrays(sources, shared, as_outputs)
