"""Values that are put aside on disk, to be taken again by the same process."""

import io
import pickle
import shutil
import tempfile
from collections.abc import Hashable
from typing import Any


class Shelf:
    """Its file has no name, so the system removes it however the process ends, and no pickle is
    read but those that this process wrote."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._starts: dict[Hashable, int] = {}
        self._room = shutil.disk_usage(tempfile.gettempdir()).free // 2

    def has_room_for(self, size: int) -> bool:
        """Within half of what was free on the disk at first."""
        return self._file.seek(0, io.SEEK_END) + size <= self._room

    def __contains__(self, key: Hashable) -> bool:
        return key in self._starts

    def __setitem__(self, key: Hashable, value: Any) -> None:
        start = self._file.seek(0, io.SEEK_END)
        pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
        self._starts[key] = start

    def __getitem__(self, key: Hashable) -> Any:
        """A fresh copy, which the caller may write over."""
        self._file.seek(self._starts[key])
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
