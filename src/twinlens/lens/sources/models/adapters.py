"""The frameworks whose models can be subjects. Each is imported only when it is used."""

from collections.abc import Mapping
from dataclasses import replace

from twinlens.errors import InputError
from twinlens.lens.sources.models.exported import OnnxModel
from twinlens.lens.sources.models.function import FunctionModel
from twinlens.lens.sources.models.model import Model
from twinlens.lens.sources.models.model_files import ModelFile, is_model_file
from twinlens.lens.sources.models.pytorch import wrappers
from twinlens.lens.sources.source import Source
from twinlens.support.extras import require, require_torch


def is_model(source: Source) -> bool:
    return callable(source.value) or is_model_file(source.value) or wrappers.is_hugging_face(source)


def _open(name: str, source: Source) -> Model:
    """The first framework that fits is taken."""
    file = ModelFile.of(source.value)
    if not (
        file.is_gguf if file else wrappers.is_module(source) or wrappers.is_hugging_face(source)
    ):
        refuse_placement(name, source)
        return OnnxModel(name, source, file) if file else FunctionModel(name, source)
    require_torch(name)
    if file:
        for module in ("gguf", "accelerate", "transformers"):
            require(module, "gguf", name)
        from twinlens.lens.sources.models.pytorch.hugging_face import HubModel

        return HubModel(name, replace(source, value=f"hf:{file.spec}"), gguf=file.name)
    if wrappers.is_module(source) and (source.dtype or source.device is not None):
        from twinlens.lens.sources.models.pytorch.precision import converted

        source = replace(source, value=converted(source))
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


def refuse_placement(name: str, source: Source) -> None:
    if source.dtype or source.device is not None:
        raise InputError(f"{name} is no PyTorch model, so it takes no dtype or device. Give none.")


def open_models(sources: Mapping[str, Source]) -> list[Model]:
    """The batches are shared, so a mask that is given for one subject serves for the others."""
    mask = next((source.mask for source in sources.values() if source.mask), None)
    wrappers.check_peft(sources)
    models = []
    for name, source in sources.items():
        if source.kind:
            raise InputError(f"{name} is a model, and kind is for saved tables. Leave it out.")
        models.append(_open(name, replace(source, mask=source.mask or mask)))
    for model in models:
        model.others = [other for other in models if other is not model]
    return models
