"""Finding an ONNX or GGUF file, and the files beside it, on disk or on the Hugging Face hub."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from twinlens.errors import InputError, first_line
from twinlens.support.extras import require
from twinlens.support.files import is_inside

_ENDINGS = (".onnx", ".gguf")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_config.json")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_BESIDE = ("config.json", "tokenizer.json", "preprocessor_config.json")
_EXPORTS = ("onnx/model.onnx", "model.onnx")


def is_model_file(value: Any) -> bool:
    if not isinstance(value, str | PathLike):
        return False
    name = str(value).lower()
    return name.endswith(_ENDINGS) or (
        name.startswith("hf:") and any(f"{e}@" in name for e in _ENDINGS)
    )


@dataclass(frozen=True)
class ModelFile:
    home: str
    """A folder, or the name of a repository."""
    name: str
    revision: str | None = None

    @staticmethod
    def of(value: Any) -> "ModelFile | None":
        """From a path, from `hf:ORG/NAME/FILE`, or from a repository that has only an export."""
        if not (is_model_file(value) or (isinstance(value, str) and value.startswith("hf:"))):
            return None
        spec = str(value).removeprefix("hf:")
        path, (name, _, revision) = Path(spec).expanduser(), spec.partition("@")
        if not is_model_file(value):
            return _only_export(*((str(path), None) if path.is_dir() else (name, revision or None)))
        if path.is_file():
            path = path.absolute()
            # On the hub, `onnx/` holds only graphs, and what they share lies above it.
            has_its_own = any((path.parent / each).is_file() for each in _BESIDE)
            above = path.parent.name == "onnx" and not has_its_own
            home = path.parent.parent if above else path.parent
            return ModelFile(str(home), str(path.relative_to(home)))
        if spec == str(value) or name.count("/") < 2:
            raise InputError(f"{path} does not exist. Give a path, or hf:ORG/NAME/FILE.")
        owner, repository, file = name.split("/", 2)
        return ModelFile(f"{owner}/{repository}", file, revision or None)

    @property
    def is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf")

    def fetch(self, name: str) -> Path:
        if Path(self.home).is_dir():
            return Path(self.home, name)
        hub = require("huggingface_hub", "torch", self.home)
        try:
            return Path(hub.hf_hub_download(self.home, name, revision=self.revision))
        except Exception as error:  # the hub and the network have their own
            raise InputError(
                f"Cannot get {name} of {self.home}. Check its name, its revision and your "
                f"connection. ({first_line(error)})"
            ) from None

    def has(self, name: str) -> bool:
        try:
            return self.fetch(name).is_file()
        except InputError:
            return False

    @cached_property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.parts if path.is_file())

    @cached_property
    def parts(self) -> list[Path]:
        """The file itself, and then those in which a large model keeps more of its weights."""
        if self.is_gguf:
            return self._gguf_parts()
        path, folder = self.fetch(self.name), PurePosixPath(self.name).parent
        return [path, *(self.fetch(str(folder / name)) for name in _external_weights(path))]

    def _gguf_parts(self) -> list[Path]:
        """Any part of a split file stands for all of them."""
        names = [self.name]
        if (split := _SPLIT.fullmatch(self.name)) and (count := int(split[2])):
            names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(count)]
        paths = [self.fetch(name) for name in names]
        if missing := [path for path in paths if not path.is_file()]:
            raise InputError(f"{missing[0]} is missing. Put every part of the model in one folder.")
        return paths

    @cached_property
    def config(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self.fetch("config.json").read_bytes()))
        return {}

    @property
    def spec(self) -> str:
        return "@".join(filter(None, [self.home, self.revision]))


def _external_weights(path: Path) -> list[str]:
    """The graph names them, and they may be called anything."""
    onnx = require("onnx", "onnx", path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except require(
        "google.protobuf.message", "onnx", path
    ).DecodeError:  # loading it will say what is wrong
        return []
    names = (
        entry.value
        for tensor in onnx.external_data_helper._get_all_tensors(model)
        for entry in tensor.external_data
        if entry.key == "location"
    )
    return list(dict.fromkeys(filter(is_inside, names)))


def _only_export(home: str, revision: str | None) -> ModelFile | None:
    has_file = require("transformers.utils", "torch", home).has_file
    with suppress(OSError, ValueError):  # loading it will say what is wrong
        names = (*_WEIGHTS, *(f"{name}.index.json" for name in _WEIGHTS[:2]), *_EXPORTS)
        first = next((name for name in names if has_file(home, name, revision)), None)
        return ModelFile(home, first, revision) if first in _EXPORTS else None
    return None
