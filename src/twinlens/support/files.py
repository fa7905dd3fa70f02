"""Writing a file whole or not at all."""

import json
import os
from pathlib import Path
from typing import Any

from twinlens.errors import InputError

PARTIAL = ".twinlens-partial"
"""The ending of a file that is still being written. Any that outlive their writer are litter."""


def write_whole(path: Path, content: bytes | str) -> None:
    """Write under a temporary name and rename, so that no reader ever meets half a file."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_inside(name: str) -> bool:
    """Whether a path that a file gives stays within the folder that it is taken from."""
    return ".." not in Path(name).parts and not Path(name).anchor


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.")


def read_json(path: Path) -> Any:
    """None if the file is missing or cut: what these files hold can always be made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content))
