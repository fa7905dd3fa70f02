"""How large a model is as it would be shipped, which is not the memory that it runs in."""

from collections.abc import Iterable
from pathlib import Path

from twinlens.lens.backends.base import Backend
from twinlens.lens.backends.model_files import ModelFile
from twinlens.lens.backends.pytorch import wrappers
from twinlens.lens.backends.pytorch.weight_size import bytes_of_weights
from twinlens.lens.source import Source
from twinlens.support.extras import require


def stored_size(source: Source, backend: Backend) -> int | None:
    """In bytes, of a model that has been opened. None if it is not known, as of a function, or of
    activations that were saved."""
    return _size(source, backend) or None


def _size(source: Source, backend: Backend) -> int:
    if backend.info.saved:
        return 0
    if source.dtype and (converted := getattr(backend, "module", None)) is not None:
        return bytes_of_weights(converted)
    if wrappers.is_module(source):
        return bytes_of_weights(source.value)
    if file := ModelFile.of(source.value):
        return file.size
    if wrappers.is_hugging_face(source):
        spec = source.value.removeprefix("hf:")
        return _of_folder(path) if (path := Path(spec).expanduser()).is_dir() else _on_the_hub(spec)
    return backend.info.weight_bytes


def _of_files(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _of_folder(folder: Path) -> int:
    """Without what is hidden, since `.git` may hold every weight a second time."""
    return _of_files(
        path
        for path in folder.rglob("*")
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _on_the_hub(spec: str) -> int:
    """A repository may hold its weights in several formats, so only one of those counts."""
    name, _, revision = spec.partition("@")
    hub = require("huggingface_hub", "torch", name)
    for config in ("config.json", "adapter_config.json"):
        cached = hub.try_to_load_from_cache(name, config, revision=revision or None)
        if isinstance(cached, str):
            folder = Path(cached).parent
            return _of_files(folder.glob("*model*.safetensors")) or _of_files(folder.glob("*.bin"))
    return 0
