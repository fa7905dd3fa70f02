"""Files that cannot be mapped as they are get unpacked, piece by piece, to one that can."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from twinlens.errors import InputError
from twinlens.support.sizes import in_bytes

MAX_UNPACKED_BYTES = 50 * 10**9
PIECE_BYTES = 2**24


def check_unpacked(path: Path, size: float, room: float | None = None) -> None:
    """Refuse a file that would unpack past the limit, or past the room that there is for it."""
    free = shutil.disk_usage(tempfile.gettempdir()).free if room is None else room
    if size > min(MAX_UNPACKED_BYTES, free):
        raise InputError(
            f"{path} unpacks to {in_bytes(size)} or more; the limit is "
            f"{in_bytes(MAX_UNPACKED_BYTES)}, and there is room for {in_bytes(free)}. "
            "Save it as .npy or safetensors, which are read where they lie."
        )


def mapped(pieces: Iterable[np.ndarray], path: Path) -> np.ndarray:
    """The pieces joined along their first axis, mapped from a temporary file with no name."""
    room, rows, last = shutil.disk_usage(tempfile.gettempdir()).free, 0, np.empty(0)
    with tempfile.TemporaryFile() as file:
        for last in pieces:
            check_unpacked(path, file.tell() + last.nbytes, room)
            file.write(last.tobytes())
            rows += len(last)
        file.flush()
        shape = (rows, *last.shape[1:])
        return np.memmap(file, last.dtype, "r", shape=shape) if file.tell() else np.empty(shape)
