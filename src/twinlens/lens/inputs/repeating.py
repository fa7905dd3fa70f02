"""Giving the same inputs several times over, and knowing a batch when it comes again."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from itertools import count, zip_longest
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.batches import changed
from twinlens.lens.inputs.examples import Streamed, open_examples
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.notes import Notes
from twinlens.lens.source import Shared
from twinlens.support.shelf import Shelf
from twinlens.support.text import TextFile


def digest(*values: Any) -> bytes:
    """Equal for batches that hold the same, whichever objects hold it."""
    found = hashlib.sha256()
    for piece in _pieces(values):
        found.update(b"%d:" % len(piece))
        found.update(piece)
    return found.digest()


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        yield b"%d items" % len(value)
        for inner in value:
            yield from _pieces(inner)
    elif isinstance(value, str):  # a chat holds more than its transcript
        yield repr(value).encode()
        yield from _pieces(getattr(value, "__dict__", {}))
    elif is_dataclass(value):
        yield from _pieces(vars(value))
    elif hasattr(value, "convert"):  # a picture
        yield from _pieces([value.mode, value.size, value.getpalette(), np.asarray(value)])
    elif hasattr(value, "shape") and not getattr(value, "is_sparse", hasattr(value, "toarray")):
        x = to_numpy(value, "A batch")
        yield f"{x.dtype} {x.shape}".encode()
        yield from _pieces(x.tolist()) if x.dtype.kind in "OT" else [x.tobytes()]
    else:
        yield _opaque(value)


def _opaque(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value).encode()


def repeatable(shared: Shared, shelf: Shelf) -> Shared:
    """With inputs that give the same batches on every pass, or else say that they do not."""
    for given in (shared.inputs, shared.labels, shared.groups):
        if isinstance(given, TextFile) and given.path.is_fifo():
            raise InputError(
                f"{given} is a pipe, and it must be read for each candidate. Save it as a file."
            )
    inputs = shared.inputs
    if not isinstance(inputs, Iterable) or isinstance(inputs, Sequence):
        return shared
    if isinstance(inputs, Iterator):
        return replace(shared, inputs=_Spooled(inputs, shelf))
    is_loader = isinstance(open_examples(inputs, shared, Notes()), Streamed)
    return replace(shared, inputs=_Watched(inputs)) if is_loader else shared


class _Spooled:
    """A generator whose batches are put on disk as they first come."""

    def __init__(self, batches: Iterator[Any], shelf: Shelf) -> None:
        self._batches, self._shelf = batches, shelf

    def __iter__(self) -> Iterator[Any]:
        for number in count():
            if (self, number) not in self._shelf:
                try:
                    batch = next(self._batches)
                except StopIteration:
                    return
                # A slice of a PyTorch tensor would be stored with all of that tensor.
                own = changed(batch, lambda x: x.clone() if hasattr(x, "clone") else x)
                self._shelf[self, number] = own
            yield self._shelf[self, number]


class _Watched:
    """A loader, which is read again for each pass. Its sampler and data set show through."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._seen: list[bytes | None] = []
        """Of each batch so far, and then None for the end."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        for number, batch in zip_longest(count(), self._loader):
            mark = None if batch is None else digest(batch)
            if number == len(self._seen):
                self._seen.append(mark)
            if mark != self._seen[number]:
                raise InputError(
                    "The loader gives other batches each time that it is read, so the candidates "
                    "would not get the same inputs. Pass iter(loader), which is read once."
                )
            if batch is None:
                return
            yield batch
