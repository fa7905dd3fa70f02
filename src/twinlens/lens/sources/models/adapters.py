"""The frameworks whose models can be subjects. Each is imported only when it is used."""

from collections.abc import Mapping
from dataclasses import replace

from twinlens.errors import InputError
from twinlens.lens.sources.models.function import FunctionModel
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.pytorch import wrappers
from twinlens.lens.sources.source import Source
from twinlens.support.extras import require, require_torch


def is_model(source: Source) -> bool:
    return callable(source.value) or wrappers.is_hugging_face(source)


def _open(name: str, source: Source) -> Model:
    """The first framework that fits is taken."""
    if not wrappers.is_module(source) and not wrappers.is_hugging_face(source):
        return FunctionModel(name, source)
    require_torch(name)
    if wrappers.is_sentence_transformer(source):
        require(
            "sentence_transformers",
            "sentence",
            f"The embedding of {name}, unlike layers='hidden.*',",
        )
        from twinlens.lens.sources.models.pytorch.sentence import SentenceModel

        return SentenceModel(name, source)
    if wrappers.is_hugging_face(source):
        require("transformers", "torch", name)
        from twinlens.lens.sources.models.pytorch.hugging_face import HubModel

        return HubModel(name, source)
    from twinlens.lens.sources.models.pytorch.module import TorchModel

    return TorchModel(name, source)


def open_models(sources: Mapping[str, Source]) -> list[Model]:
    """The batches are shared, so a mask that is given for one subject serves for the others."""
    mask = next((source.mask for source in sources.values() if source.mask), None)
    wrappers.check_peft(sources)
    models = []
    for name, source in sources.items():
        if source.kind:
            raise InputError(f"{name} is a model, and kind is for saved tables. Leave it out.")
        models.append(_open(name, replace(source, mask=source.mask or mask)))
    return models
