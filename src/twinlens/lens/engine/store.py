"""Where collected rows are kept: in memory while they fit, and then in a mapped file."""

import io
import mmap
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.stats.devices import to_host
from twinlens.support.randomness import scramble
from twinlens.support.sizes import in_bytes

Reader = Callable[[np.ndarray], Any]
"""From ids to those rows of one array. The result is a copy, which the caller may write over."""

_ALIGNMENT = 8


def require_disk(size: float, free: int) -> None:
    if size > free:
        raise InputError(
            f"The activations take {in_bytes(size)} or more, which is beyond the budget of memory, "
            f"and {tempfile.gettempdir()} has {in_bytes(free)} free. Set TMPDIR to a larger disk, "
            "choose fewer layers with --layers (layers=), or pool the positions."
        )


class Store:
    """Named arrays of rows × features, which arrive a batch of rows at a time.

    Its file has no name, so the system removes it however the process ends.
    """

    def __init__(self, room: int, expected: int = 0) -> None:
        self._room = room
        self._file: IO[bytes] = io.BytesIO()
        self._free = shutil.disk_usage(tempfile.gettempdir()).free
        self._ids: dict[Hashable, list[np.ndarray]] = defaultdict(list)
        self._starts: dict[Hashable, list[int]] = defaultdict(list)
        self._rows: dict[Hashable, tuple[Hashable, np.dtype[Any], int]] = {}
        self._make_room(expected)

    def add(self, series: Hashable, ids: np.ndarray, arrays: Mapping[Any, np.ndarray]) -> None:
        """One batch. Every batch of a `series` has the same names, and rows of its own."""
        self._make_room(self._file.tell() + sum(x.nbytes for x in arrays.values()))
        self._ids[series].append(ids)
        for name, x in arrays.items():
            _, dtype, _ = self._rows.setdefault(name, (series, x.dtype, x.shape[1]))
            self._starts[name].append(self._file.tell())
            self._file.write(np.ascontiguousarray(x, dtype).reshape(-1).data)
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))

    def _make_room(self, size: int) -> None:
        if size > self._room:
            require_disk(size, self._free)
            if isinstance(in_memory := self._file, io.BytesIO):
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(in_memory.getbuffer())

    def readers(self) -> dict[Any, Reader]:
        """Call it once, after the last batch. The rows last for as long as their readers do."""
        memory: mmap.mmap | memoryview
        if isinstance(self._file, io.BytesIO):
            memory = self._file.getbuffer()
        else:
            self._file.flush()
            memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        places = {series: _places(batches) for series, batches in self._ids.items()}
        return {
            name: _reader(memory, np.array(self._starts[name]), *places[series], dtype, width)
            for name, (series, dtype, width) in self._rows.items()
        }

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        if not isinstance(self._file, io.BytesIO):
            self._file.close()


def _places(batches: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """By id, each row's batch and its place in that."""
    count = 1 + max(int(ids.max(initial=-1)) for ids in batches)
    batch_of, place_of = np.zeros((2, count), np.int32)
    for number, ids in enumerate(batches):
        batch_of[ids], place_of[ids] = number, np.arange(len(ids))
    return batch_of, place_of


def _reader(
    memory: mmap.mmap | memoryview,
    starts: np.ndarray,
    batch_of: np.ndarray,
    place_of: np.ndarray,
    dtype: np.dtype[Any],
    width: int,
) -> Reader:
    # Row i of this view begins at the store's i-th number, so one index gathers any rows.
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(memory, dtype), width)

    def read(ids: np.ndarray) -> np.ndarray:
        rows = windows[starts[batch_of[ids]] // dtype.itemsize + place_of[ids] * np.int64(width)]
        if isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            memory.madvise(mmap.MADV_DONTNEED)  # or the pages would count as the process's memory
        return np.asarray(rows)

    return read


class RowSample:
    """A random sample of some arrays' rows, which is the same in whatever batches they arrive."""

    def __init__(self, names: Sequence[Hashable], size: int, seed: int) -> None:
        self._names, self._size, self._seed = names, size, seed
        self._ids = np.empty(0, np.int64)
        self._arrays: dict[Any, np.ndarray] = {}

    def add(self, ids: np.ndarray, arrays: Mapping[Any, np.ndarray]) -> None:
        """The rows whose random keys are lowest stay, and take the places of those that go."""
        if not self._names:
            return
        held = len(self._ids)
        keys = scramble(np.concatenate([self._ids, ids]), "sample", self._seed)
        stays = np.zeros(len(keys), bool)
        stays[np.argsort(keys)[: self._size]] = True
        arrivals = np.flatnonzero(stays[held:])
        places = np.concatenate([np.flatnonzero(~stays[:held]), np.arange(held, stays.sum())])
        self._ids = np.resize(self._ids, stays.sum())
        self._ids[places] = ids[arrivals]
        for name in self._names:
            x = to_host(arrays[name][arrivals])
            kept = self._arrays.setdefault(name, np.empty((0, x.shape[1]), x.dtype))
            kept.resize((len(self._ids), x.shape[1]), refcheck=False)  # in place
            kept[places] = x

    def readers(self) -> tuple[np.ndarray, dict[Any, Reader]]:
        """The ids that it holds, in order, and a reader of each array."""
        order = np.argsort(self._ids)
        ids = self._ids[order]

        def reader(x: np.ndarray) -> Reader:
            return lambda some: x[order[np.searchsorted(ids, some)]]

        return ids, {name: reader(x) for name, x in self._arrays.items()}
