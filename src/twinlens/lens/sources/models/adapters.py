"""The frameworks whose models can be subjects. Each is imported only when it is used."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from twinlens.errors import InputError
from twinlens.lens.sources.models.function import FunctionModel
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.pytorch import wrappers
from twinlens.lens.sources.source import Source
from twinlens.support.extras import require, require_torch


def _sentence_transformer(name: str, source: Source) -> Model:
    require_torch(name)
    require(
        "sentence_transformers", "sentence", f"The embedding of {name}, unlike layers='hidden.*',"
    )
    from twinlens.lens.sources.models.pytorch.sentence import SentenceModel

    return SentenceModel(name, source)


def _hugging_face(name: str, source: Source) -> Model:
    require_torch(name)
    require("transformers", "torch", name)
    from twinlens.lens.sources.models.pytorch.hugging_face import HubModel

    return HubModel(name, source)


def _pytorch(name: str, source: Source) -> Model:
    require_torch(name)
    from twinlens.lens.sources.models.pytorch.module import TorchModel

    return TorchModel(name, source)


ADAPTERS: list[tuple[Callable[[Source], bool], Callable[[str, Source], Model]]] = [
    (wrappers.is_sentence_transformer, _sentence_transformer),
    (wrappers.is_hugging_face, _hugging_face),
    (wrappers.is_module, _pytorch),
    (lambda source: callable(source.value), FunctionModel),
]
"""How to recognise a model, and how to open it. The first that fits is taken."""


def is_model(source: Source) -> bool:
    return any(fits(source) for fits, _ in reversed(ADAPTERS))  # the first may ask the hub


def open_models(sources: Mapping[str, Source]) -> list[Model]:
    """The batches are shared, so a mask that is given for one subject serves for the others."""
    mask = next((source.mask for source in sources.values() if source.mask), None)
    wrappers.check_peft(sources)
    models = []
    for name, source in sources.items():
        if source.kind:
            raise InputError(f"{name} is a model, and kind is for saved tables. Leave it out.")
        adapter = next(adapter for fits, adapter in ADAPTERS if fits(source))
        models.append(adapter(name, replace(source, mask=source.mask or mask)))
    return models
