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
from twinlens.support.extras import require, require_llama_cpp, require_torch
from twinlens.support.memory import require_room_for_weights


def is_model(source: Source) -> bool:
    value = source.value
    is_file = is_model_file(value) or wrappers.is_hugging_face(source)
    return is_file or callable(value) or isinstance(value, Backend)


def open_backend(name: str, source: Source, notes: Notes, memory: int | None) -> Backend:
    """The first that fits is taken. A new backend gets its line here."""
    file = ModelFile.of(source.value)
    if file and file.is_gguf:
        return _in_llama_cpp(name, source, file, notes, memory)
    if not file and (wrappers.is_module(source) or wrappers.is_hugging_face(source)):
        return _in_pytorch(name, source, notes, memory)
    refuse_placement(name, source)
    if file:
        require_room_for_weights(name, file.size, memory)
        return OnnxBackend(name, source, file)
    if isinstance(source.value, Backend):
        return UsersBackend(name, source)
    return FunctionBackend(name, source)


def _in_llama_cpp(
    name: str, source: Source, file: ModelFile, notes: Notes, memory: int | None
) -> Backend:
    refuse_placement(name, replace(source, cache_type=None))
    require_llama_cpp(name)
    require_room_for_weights(name, file.size, memory)
    from twinlens.lens.backends.llama.backend import LlamaBackend

    return LlamaBackend(name, source, file, notes)


def _in_pytorch(name: str, source: Source, notes: Notes, memory: int | None) -> Backend:
    _refuse_cache_type(name, source)
    require_torch(name)
    if wrappers.is_module(source) and (source.dtype or source.device is not None):
        from twinlens.lens.backends.pytorch.precision import converted

        source = replace(source, value=converted(name, source))
    if wrappers.is_sentence_transformer(source):
        purpose = f"The embedding of {name}, unlike layers='hidden.*',"
        require("sentence_transformers", "sentence", purpose)
        from twinlens.lens.backends.pytorch.sentence import SentenceBackend

        return SentenceBackend(name, source, notes, memory)
    if wrappers.is_hugging_face(source):
        require("transformers", "torch", name)
        from twinlens.lens.backends.pytorch.hugging_face import HuggingFaceBackend

        return HuggingFaceBackend(name, source, notes, memory)
    from twinlens.lens.backends.pytorch.module import TorchBackend

    return TorchBackend(name, source, notes)


def refuse_placement(name: str, source: Source) -> None:
    if source.dtype or source.device is not None:
        raise InputError(f"{name} is no PyTorch model, so it takes no dtype or device. Give none.")
    _refuse_cache_type(name, source)


def _refuse_cache_type(name: str, source: Source) -> None:
    if source.cache_type:
        raise InputError(
            f"{name} is no GGUF file, so it takes no cache_type. Give that only for one that is, "
            "as in --cache-type candidate=q8_0."
        )
