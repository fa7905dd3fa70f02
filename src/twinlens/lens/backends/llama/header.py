"""What a GGUF file says before its weights: its metadata, and where each tensor lies."""

import ctypes as c
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinlens.lens.backends.llama.library import calling, ggml, unreadable

_STRING = 8
_NUMBERS: dict[int, Any] = {
    **dict(enumerate([c.c_uint8, c.c_int8, c.c_uint16, c.c_int16, c.c_uint32, c.c_int32])),
    **{6: c.c_float, 7: c.c_bool, 10: c.c_uint64, 11: c.c_int64, 12: c.c_double},
}
"""By `gguf_type`."""
FLOAT32 = 0
"""A `ggml_type`."""
_VECTORS = ("_norm.weight", ".bias", "token_types.weight")


class _Options(c.Structure):
    _fields_ = (("no_alloc", c.c_bool), ("context", c.c_void_p))


class Tensor(NamedTuple):
    path: Path
    offset: int
    size: int
    ggml_type: int

    def mapped(self) -> np.ndarray:
        """Its bytes, which stay in the file."""
        return np.memmap(self.path, np.uint8, "r", self.offset, (self.size,))


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    """Its numbers and strings, without its lists."""
    tensors: dict[str, Tensor]

    @staticmethod
    def of(paths: Sequence[Path]) -> "Header":
        """Of a file, or of the parts of a split one. The first part holds the metadata."""
        metadata: dict[str, Any] = {}
        tensors: dict[str, Tensor] = {}
        for path in reversed(paths):
            with _opened(path) as file:
                metadata = dict(_metadata(file))
                tensors |= dict(_tensors(file, path))
        return Header(paths[0], metadata, tensors)

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def setting(self, name: str) -> Any:
        """One of its architecture's, or None."""
        return self.metadata.get(f"{self.architecture}.{name}")

    def floats(self, name: str) -> np.ndarray | None:
        """A tensor of float32, as every vector is."""
        tensor = self.tensors.get(name)
        if tensor is None or tensor.ggml_type != FLOAT32:
            return None
        return np.array(tensor.mapped().view(np.float32))

    def require_float32_vectors(self) -> None:
        """llama.cpp loads a file in which they have another type, and aborts when it runs."""
        for name, tensor in self.tensors.items():
            if name.endswith(_VECTORS) and tensor.ggml_type != FLOAT32:
                raise unreadable(self.path, f"{name} must be in float32")

    def save_metadata(self, to: Path) -> None:
        """As a GGUF file with no tensors, which still holds the whole tokeniser."""
        copy = ggml("gguf_init_empty", c.c_void_p)()
        with _opened(self.path) as file:
            ggml("gguf_set_kv", None, c.c_void_p, c.c_void_p)(copy, file)
            for key in self.metadata:
                if key.startswith("split."):
                    ggml("gguf_remove_key", c.c_int64, c.c_void_p, c.c_char_p)(copy, key.encode())
            write = ggml("gguf_write_to_file", c.c_bool, c.c_void_p, c.c_char_p, c.c_bool)
            written = write(copy, os.fsencode(to), True)
            ggml("gguf_free", None, c.c_void_p)(copy)
        if not written:
            raise OSError(errno.EIO, "The tokeniser could not be written", str(to))


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    with calling():
        read = ggml("gguf_init_from_file", c.c_void_p, c.c_char_p, _Options)
        if not (file := read(os.fsencode(path), _Options(no_alloc=True))):
            raise unreadable(path, "its header cannot be read")
        try:
            yield file
        finally:
            ggml("gguf_free", None, c.c_void_p)(file)


def _getter(name: str, result: Any) -> Any:
    """The function that gives something of a file's Nth key or tensor."""
    return ggml(f"gguf_get_{name}", result, c.c_void_p, c.c_int64)


def _metadata(file: int) -> Iterator[tuple[str, Any]]:
    for number in range(ggml("gguf_get_n_kv", c.c_int64, c.c_void_p)(file)):
        key = _getter("key", c.c_char_p)(file, number).decode(errors="replace")
        kind = _getter("kv_type", c.c_int)(file, number)
        if kind == _STRING:
            yield key, _getter("val_str", c.c_char_p)(file, number).decode(errors="replace")
        elif kind in _NUMBERS:
            address = _getter("val_data", c.c_void_p)(file, number)
            yield key, _NUMBERS[kind].from_address(address).value


def _tensors(file: int, path: Path) -> Iterator[tuple[str, Tensor]]:
    start = ggml("gguf_get_data_offset", c.c_size_t, c.c_void_p)(file)
    name, kind = _getter("tensor_name", c.c_char_p), _getter("tensor_type", c.c_int)
    offset, size = _getter("tensor_offset", c.c_size_t), _getter("tensor_size", c.c_size_t)
    for n in range(ggml("gguf_get_n_tensors", c.c_int64, c.c_void_p)(file)):
        tensor = Tensor(path, start + offset(file, n), size(file, n), kind(file, n))
        yield name(file, n).decode(errors="replace"), tensor
