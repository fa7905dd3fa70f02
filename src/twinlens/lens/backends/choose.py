"""Which backend runs a model. Each framework is imported only when it is used.

Saved arrays, records and a study's checkpoints are backends too, but bring their own rows or
inputs. `api/open_subjects.py` tells them apart.
"""

from dataclasses import replace

from twinlens.errors import InputError
from twinlens.lens.backends.base import Backend
from twinlens.lens.backends.function import FunctionBackend
from twinlens.lens.backends.model_files import ModelFile, is_model_file
from twinlens.lens.backends.onnx import OnnxBackend
from twinlens.lens.backends.pytorch import wrappers
from twinlens.lens.backends.users import UsersBackend
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.support.extras import require, require_torch
from twinlens.support.memory import require_room_for_weights


def is_model(source: Source) -> bool:
    value = source.value
    is_file = is_model_file(value) or wrappers.is_hugging_face(source)
    return is_file or callable(value) or isinstance(value, Backend)


def open_backend(name: str, source: Source, notes: Notes, memory: int | None) -> Backend:
    """The first that fits is taken. A new backend gets its line here."""
    file = ModelFile.of(source.value)
    if file.is_gguf if file else wrappers.is_module(source) or wrappers.is_hugging_face(source):
        return _in_pytorch(name, source, file, notes, memory)
    refuse_placement(name, source)
    if file:
        require_room_for_weights(name, file.size, memory)
        return OnnxBackend(name, source, file)
    if isinstance(source.value, Backend):
        return UsersBackend(name, source)
    return FunctionBackend(name, source)


def _in_pytorch(
    name: str, source: Source, gguf: ModelFile | None, notes: Notes, memory: int | None
) -> Backend:
    require_torch(name)
    if gguf:
        for module in ("gguf", "accelerate", "transformers"):
            require(module, "gguf", name)
        source = replace(source, value=f"hf:{gguf.spec}")
    elif wrappers.is_module(source) and (source.dtype or source.device is not None):
        from twinlens.lens.backends.pytorch.precision import converted

        source = replace(source, value=converted(name, source))
    if not gguf and wrappers.is_sentence_transformer(source):
        purpose = f"The embedding of {name}, unlike layers='hidden.*',"
        require("sentence_transformers", "sentence", purpose)
        from twinlens.lens.backends.pytorch.sentence import SentenceBackend

        return SentenceBackend(name, source, notes, memory)
    if wrappers.is_hugging_face(source):
        require("transformers", "torch", name)
        from twinlens.lens.backends.pytorch.hugging_face import HuggingFaceBackend

        return HuggingFaceBackend(name, source, notes, memory, gguf.name if gguf else None)
    from twinlens.lens.backends.pytorch.module import TorchBackend

    return TorchBackend(name, source, notes)


def refuse_placement(name: str, source: Source) -> None:
    if source.dtype or source.device is not None:
        raise InputError(f"{name} is no PyTorch model, so it takes no dtype or device. Give none.")
