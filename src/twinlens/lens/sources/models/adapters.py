"""The frameworks whose models can be subjects. Each is imported only when it is used."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from twinlens.errors import InputError
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.pytorch.wrappers import unwrapped
from twinlens.lens.sources.source import Source
from twinlens.support.extras import is_a, require, require_torch


def _is_hugging_face(value: Any) -> bool:
    named = isinstance(value, str) and value.startswith("hf:")
    inner = unwrapped(value)
    adapter = is_a(inner, "peft.peft_model", "PeftModel")
    inner = inner.get_base_model() if adapter else inner
    return named or is_a(inner, "transformers.modeling_utils", "PreTrainedModel")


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
    _check_adapters(sources)
    models = []
    for name, source in sources.items():
        adapter = next(adapter for fits, adapter in ADAPTERS if fits(source.value))
        models.append(adapter(name, replace(source, mask=source.mask or mask)))
    return models


def _check_adapters(sources: Mapping[str, Source]) -> None:
    for name, source in sources.items():
        if is_a(adapter := unwrapped(source.value), "peft.peft_model", "PeftModel"):
            inside = adapter.get_base_model()
            if bases := [key for key, s in sources.items() if s.value is inside and not s.forward]:
                raise InputError(
                    f"PEFT put the adapter of {name} into {bases[0]} itself, so both would run "
                    "with it. Load a second copy of the base model, or deep-copy it beforehand."
                )
