"""Named arrays in safetensors files, with a checksum so that damage is noticed."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinlens.errors import InputError
from twinlens.support.files import write_whole


class Damaged(InputError):
    """A stored file is not as it was written."""


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def write_tensors(path: Path, arrays: Mapping[str, Any]) -> None:
    # safetensors writes an array's memory as it lies, which would scramble a transposed one.
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_whole(path, safetensors.numpy.save(plain, metadata={"sha256": _checksum(plain)}))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            expected = (file.metadata() or {}).get("sha256")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise Damaged(f"{path} is missing. Run the study again to restore it.") from None
    except (safetensors.SafetensorError, TypeError):
        expected, arrays = None, {}
    if expected != _checksum(arrays):
        raise Damaged(f"{path} is damaged. Run the study again to restore it.")
    return arrays


def is_intact(path: Path) -> bool:
    try:
        read_tensors(path)
    except Damaged:
        return False
    return True
