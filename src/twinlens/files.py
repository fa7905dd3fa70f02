"""Writing a file whole or not at all, and reading text however an editor saved it."""

import codecs
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from twinlens.errors import InputError, in_bytes

PARTIAL = ".twinlens-partial"
"""The ending of a file that is still being written. Any that outlive their writer are litter."""

MAX_TEXT_BYTES = 10**9

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def write_whole(path: Path, content: bytes | str) -> None:
    """Write under a temporary name and rename, so that no reader ever meets half a file."""
    data = content.encode() if isinstance(content, str) else content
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


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.")


def read_text(path: Path) -> str:
    """A user's text file, in UTF-8, UTF-16, UTF-32 or Windows-1252, with `\\n` for line ends."""
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES
            data = b"" if too_large else file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if too_large or len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {in_bytes(MAX_TEXT_BYTES)}. Split it.")
    with as_text(io.BytesIO(data), path) as text:
        return text.read().removesuffix("\x1a")


def as_text(file: BinaryIO, path: Path) -> TextIO:
    """The same for a file that is too large to hold. It is read once to find its encoding."""
    start = file.read(4)
    encodings = [name for mark, name in _MARKS if start.startswith(mark)][:1]
    if not encodings and b"\0" in start[:2]:  # UTF-16 without its mark
        encodings = ["utf-16-be" if start[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8-sig", "cp1252"]:
        file.seek(0)
        pieces = codecs.iterdecode(iter(lambda: file.read(2**20), b""), encoding)
        with suppress(UnicodeDecodeError):
            if not any("\0" in piece for piece in pieces):
                file.seek(0)
                return io.TextIOWrapper(file, encoding)
    raise InputError(f"{path} is not text, or is cut short. Save it as UTF-8 text.")
