"""A user's text file, however an editor saved it."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from twinlens.errors import InputError
from twinlens.support.files import unreadable
from twinlens.support.sizes import in_bytes

MAX_TEXT_BYTES = 10**9
WESTERN = "windows-1252"
"""Tried when a file has no mark and is not UTF-8. Most other code pages pass for it too."""

_PIECE = 2**20
_QUIET = logging.NullHandler()


def encoding_of(file: BinaryIO) -> str:
    """By its mark; or else UTF-8 or Windows-1252, judged on the lines that are not plain ASCII."""
    from bs4.dammit import EncodingDetector, UnicodeDammit

    if marked := EncodingDetector.strip_byte_order_mark(file.read(4))[1]:
        return marked
    file.seek(0)
    pieces = (piece + file.readline() for piece in iter(partial(file.read, _PIECE), b""))
    sample = next((piece for piece in pieces if not piece.isascii()), b" ")
    logging.getLogger("bs4.dammit").addHandler(_QUIET)  # what cannot be decoded gets our message
    found = UnicodeDammit(sample, user_encodings=["utf-8", WESTERN]).original_encoding
    return WESTERN if found == WESTERN else "utf-8"


@contextmanager
def as_text(file: BinaryIO, path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """With `\\n` for line ends, and without the mark."""
    name = encoding or encoding_of(file)
    file.seek(0)
    try:
        text = io.TextIOWrapper(file, name)
    except LookupError:
        raise InputError(f"Unknown encoding {name!r}. Give one such as utf-8 or cp1251.") from None
    with text:
        try:
            start = text.read(4096)
            if "\0" in start:
                raise UnicodeError
            text.seek(0)
            if start.startswith("\ufeff"):
                text.read(1)
            yield text
        except UnicodeError:
            raise InputError(
                f"{path} is not {name} text, or is cut short. Save it as UTF-8, or name its "
                "encoding with --encoding (encoding=), such as utf-16-le or cp1251."
            ) from None


@dataclass(frozen=True)
class TextFile:
    """A file as the user named it, with its encoding if they gave one."""

    name: str | os.PathLike[str]
    encoding: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    def read(self) -> str:
        return decoded(self.path, self.encoding)[0]

    def __str__(self) -> str:
        return os.fspath(self.name)


def decoded(path: Path, encoding: str | None) -> tuple[str, str]:
    """The text, and the encoding that it was read in."""
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES
            data = b"" if too_large else file.read(MAX_TEXT_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise unreadable(path, error) from None
    if too_large or len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {in_bytes(MAX_TEXT_BYTES)}. Split it.")
    with as_text(io.BytesIO(data), path, encoding) as text:
        return text.read().removesuffix("\x1a"), text.encoding


def encodable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which no table can store."""
    return name.encode(errors="backslashreplace").decode()
