"""A record's folder.

| File | What it holds |
|---|---|
| `run.json` | The format's version, and the SHA-256 of every other file |
| `record.json` | The model's `ModelInfo` and options, the inputs' layout, labels and groups |
| `inputs.safetensors` | The inputs that are tensors, and each text's tokens |
| `activations-N.safetensors` | Some examples' activations, end to end, with each one's length |
| `head.safetensors` | The output layer, if that is kept in place of the logits |
| `tokenizer/`, `processor/`, `images/` | As transformers saves them; and the input images |
| `tokenizer/tokenizer.gguf` | In place of those files, a GGUF file's metadata |
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.errors import InputError
from twinlens.support import manifest
from twinlens.support.files import is_inside
from twinlens.support.saving import exclusive, replacing, require_writable

KIND = "record"
DESCRIPTION, INPUTS, HEAD = "record.json", "inputs.safetensors", "head.safetensors"
TOKENIZER, PROCESSOR, IMAGES = "tokenizer", "processor", "images"
TOKENS, OUTPUT_TOKENS = "tokens of the layers", "tokens of the outputs"
"""Kept as activations are: what the model was run on. They differ if some tokens were masked."""
OURS = (DESCRIPTION, INPUTS, HEAD, TOKENIZER, PROCESSOR, IMAGES, "activations-0.safetensors")


def is_record(value: Any) -> bool:
    if not isinstance(value, str | PathLike) or str(value).startswith(("hf:", "run:")):
        return False
    return os.path.isfile(Path(value).expanduser() / DESCRIPTION)  # noqa: PTH113 - it never raises


def shard_name(number: int) -> str:
    return f"activations-{number}.safetensors"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_free(folder: Path) -> dict[str, Any]:
    """Refuse a folder that a record cannot be saved in. Gives any earlier one's manifest."""
    require_writable(folder)
    return manifest.earlier_results(folder, KIND, OURS) or {}


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files replace any earlier record once the block ends."""
    with exclusive(folder), replacing(folder, require_free(folder).get("files", ())) as staged:
        yield staged
        paths = sorted(path for path in staged.rglob("*") if path.is_file())
        files = {path.relative_to(staged).as_posix(): _checksum(path) for path in paths}
        manifest.write_manifest(staged, KIND, {"files": files})


def verified_files(folder: Path) -> list[str]:
    """The record's files, once each is seen to be as it was written."""
    found = manifest.read_manifest(folder)
    files = found.get("files")
    if found["kind"] != KIND or not isinstance(files, dict) or DESCRIPTION not in files:
        raise InputError(f"{folder / manifest.NAME} is not a record's. Make the record again.")
    for name, expected in files.items():
        path = folder / name
        if not (is_inside(name) and path.is_file() and _checksum(path) == expected):
            raise InputError(
                f"{path} is missing or damaged. Copy the record again, or make it again with "
                "twinlens record."
            )
    return list(files)
