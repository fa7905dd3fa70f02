"""Replacing several files of a folder together, or not at all, by one process at a time."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from twinlens.errors import InputError
from twinlens.support.files import is_inside, read_json, write_json

_BEGUN, _WHOLE, _OUTDATED = ".twinlens-saving", ".twinlens-saved", "outdated.json"
_LOCK = ".twinlens-lock"
_held: ContextVar[frozenset[Path]] = ContextVar("folders held", default=frozenset())

Result = TypeVar("Result")


def require_writable(folder: Path) -> None:
    """Refuse, before the work, a folder that its results could not be written to."""
    for place in (folder, folder / "tables", folder / "figures"):
        try:
            existing = next(path for path in (place, *place.absolute().parents) if path.exists())
            if not existing.is_dir():
                raise InputError(
                    f"{place} is a file, or is inside one. Give a folder for the results."
                )
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to {place}: {error.strerror}. Use another folder."
            ) from None


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Wait until nobody else is saving into the folder or opening it, and then keep them out.

    The system frees the lock however the process ends. Its file stays, since removing it would let
    two processes lock two different files of one name.
    """
    import filelock

    path = folder.resolve() / _LOCK
    if path in _held.get():
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    read_only = path.exists() and not os.access(path, os.W_OK)  # it may be a colleague's
    with path.open("r" if read_only else "a") as file:
        with suppress(OSError):  # some network file systems have no locks
            filelock.lock_descriptor(file.fileno())
        token = _held.set(_held.get() | {path})
        try:
            yield
        finally:
            _held.reset(token)


def read_between_saves(folder: Path, read: Callable[[], Result]) -> Result:
    """What `read` gives when no save is under way. No lock file is added to a folder that has none:
    if one appears during the read, a save has begun, and the folder is read again after it."""
    lock = folder / _LOCK
    if not lock.exists():
        try:
            result = read()
        except Exception:
            if not lock.exists():
                raise
        if not lock.exists():
            return result
    with exclusive(folder):
        return read()


@contextmanager
def replacing(folder: Path, outdated: Collection[str]) -> Iterator[Path]:
    """Gives an empty folder to write in. Once the block ends, its files take their places in
    `folder`, and those `outdated` that were not written again are removed.

    One rename decides it, and nothing after that needs room on the disk. Whoever opens the folder
    finishes a move that was killed.
    """
    with exclusive(folder):
        finish_replacing(folder)
        begun = folder / _BEGUN
        shutil.rmtree(begun, ignore_errors=True)
        begun.mkdir()
        try:
            yield begun
            for lock in list(begun.rglob(_LOCK)):  # of saves within this one
                lock.unlink()
            removed = [name for name in outdated if not (begun / name).exists()]
            write_json(begun / _OUTDATED, removed)
            for inner in filter(Path.is_dir, begun.iterdir()):
                (folder / inner.name).mkdir(exist_ok=True)
            begun.rename(folder / _WHOLE)
            finish_replacing(folder)
        finally:
            shutil.rmtree(begun, ignore_errors=True)
            finish_replacing(folder)  # after Ctrl-C during the move


def finish_replacing(folder: Path) -> None:
    whole = folder / _WHOLE
    if not whole.is_dir():
        return
    with exclusive(folder):
        if not whole.is_dir():  # its own process was still at work
            return
        for name in read_json(whole / _OUTDATED) or ():
            if is_inside(name):
                (folder / name).unlink(missing_ok=True)
        (whole / _OUTDATED).unlink(missing_ok=True)
        for path in [path for path in whole.rglob("*") if path.is_file()]:
            place = folder / path.relative_to(whole)
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, place)
        shutil.rmtree(whole)
