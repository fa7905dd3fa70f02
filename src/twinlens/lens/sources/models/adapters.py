"""The frameworks whose models can be subjects. Each is imported only when it is used."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.source import Source
from twinlens.support.extras import is_a, require, require_torch


def _is_hugging_face(value: Any) -> bool:
    named = isinstance(value, str) and value.startswith("hf:")
    return named or is_a(value, "transformers.modeling_utils", "PreTrainedModel")


def _hugging_face(name: str, source: Source) -> Model:
    require_torch(name)
    require("transformers", "torch", name)
    from twinlens.lens.sources.models.pytorch.hugging_face import HubModel

    return HubModel(name, source)


def _pytorch(name: str, source: Source) -> Model:
    require_torch(name)
    from twinlens.lens.sources.models.pytorch.module import TorchModel

    return TorchModel(name, source)


ADAPTERS: list[tuple[Callable[[Any], bool], Callable[[str, Source], Model]]] = [
    (_is_hugging_face, _hugging_face),
    (lambda value: is_a(value, "torch.nn", "Module"), _pytorch),
]
"""How to recognise a model, and how to open it. The first that fits is taken."""


def is_model(value: Any) -> bool:
    return any(fits(value) for fits, _ in ADAPTERS)


def open_models(sources: Mapping[str, Source]) -> list[Model]:
    """The batches are shared, so a mask that is given for one subject serves for the others."""
    mask = next((source.mask for source in sources.values() if source.mask), None)
    models = []
    for name, source in sources.items():
        adapter = next(adapter for fits, adapter in ADAPTERS if fits(source.value))
        models.append(adapter(name, replace(source, mask=source.mask or mask)))
    return models
