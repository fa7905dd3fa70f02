"""Saving a long pass part-way, so that a killed comparison carries on from there.

Everything that keeps a running sum gives its state as named arrays. Restoring those and skipping
the batches already seen makes the same additions in the same order, so the result is exact.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from twinlens.support.tensors import Damaged, read_tensors, write_tensors

SECONDS = 45
State = dict[str, np.ndarray]


class Stateful(Protocol):
    def state(self) -> State: ...
    def restore(self, state: State) -> None: ...


def nest(states: Mapping[Any, State]) -> State:
    return {f"{outer}/{name}": x for outer, state in states.items() for name, x in state.items()}


def part(state: State, outer: object) -> State:
    prefix = f"{outer}/"
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


class Snapshot:
    """The state of one pass in one file. With no path, nothing is saved."""

    def __init__(self, path: Path | None, keepers: Mapping[str, Stateful]) -> None:
        self._path, self._keepers, self._saved = path, keepers, time.monotonic()

    def restore(self) -> int:
        """How many batches the saved state covers."""
        with suppress(Damaged):
            if self._path:
                state = read_tensors(self._path)
                for name, keeper in self._keepers.items():
                    keeper.restore(part(state, name))
                return int(state["batches"])
        return 0

    def save_if_due(self, batches: int) -> None:
        if self._path and time.monotonic() - self._saved >= SECONDS:
            state = nest({name: keeper.state() for name, keeper in self._keepers.items()})
            write_tensors(self._path, state | {"batches": np.array(batches)})
            self._saved = time.monotonic()
