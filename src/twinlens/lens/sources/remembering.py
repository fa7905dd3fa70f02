"""A model that is set beside several others in turn, and is run only for the first of them.

Its backend is opened once, and what it gives for each batch is put on disk. Everything else is
settled afresh for each pair, so a pair's scores are those that it would get alone. A batch that it
has not met, as when another model wants shorter texts, is simply run.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from twinlens.lens.backends.base import Backend, Edit, Head, ModelBatch, release
from twinlens.lens.backends.choose import open_backend
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.repeating import digest
from twinlens.lens.notes import Notes
from twinlens.lens.row_index import Batch
from twinlens.lens.source import Source
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.stats.devices import Array
from twinlens.lens.subjects import Opened, Patch
from twinlens.support.shelf import Shelf

_OTHER_RUNS = ("generate", "decode", "shapes_until_failure")
"""Besides `run` and `head`, the methods of a backend whose results are remembered."""
_ONE_VECTOR = ("mean", "first", "last")

Arrays = Mapping[str, np.ndarray]


class Remembered:
    """The subject of this name, for as long as its `shelf` is open."""

    def __init__(self, name: str, shelf: Shelf) -> None:
        self.name, self._shelf = name, shelf
        self._runs: dict[str | None, _Runs] = {}
        """By prefix, which a backend may hold, and which a corpus may change."""

    @property
    def ran_out_of_disk(self) -> bool:
        return any(runs.ran_out_of_disk for runs in self._runs.values())

    def backend(self, source: Source, memory: int | None) -> Backend:
        """Ask for it once for each pair."""
        if source.prefix not in self._runs:
            notes = Notes()
            backend = open_backend(self.name, source, notes, memory)
            self._runs[source.prefix] = _Runs(backend, notes, self._shelf)
        runs = self._runs[source.prefix]
        runs.trials.clear()
        return runs.backend

    def within(self, opened: Opened) -> Opened:
        """With what its backend has noted, and with its pooled layers remembered as rows."""
        subject = opened.subjects[self.name]
        assert isinstance(subject, ModelSubject)
        runs = self._runs[subject.model.source.prefix]
        own = subject.notes
        own.said.extend(runs.notes.said)
        own.left_out.update(runs.notes.left_out)
        own.warnings.extend(each for each in runs.notes.warnings if each not in own.warnings)
        if subject.rule.pool not in _ONE_VECTOR:
            return opened
        parts = {each.name: getattr(subject, each.name) for each in fields(subject)}
        return replace(opened, subjects={**opened.subjects, self.name: _Pooled(**parts, runs=runs)})

    def release(self) -> None:
        """Its weights are loaded again only if it meets a new batch."""
        for runs in self._runs.values():
            release(runs.backend)


class _Runs:
    """It takes over the methods of one backend, which thus still has its own optional protocols."""

    def __init__(self, backend: Backend, notes: Notes, shelf: Shelf) -> None:
        self.backend, self.notes, self._shelf = backend, notes, shelf
        self.ran_out_of_disk = False
        self.trials: Counter[bytes] = Counter()
        """How often each batch has been tried for this pair. A trial runs one twice to see whether
        the model is random, so the second run is not answered with the first."""
        self._heads: dict[bytes, Head | None] = {}
        self._passed_over: Collection[str] = ()
        takers: dict[str, Callable[..., Any]] = {"run": self._run, "head": self._head}
        takers |= {name: partial(self._once, name) for name in _OTHER_RUNS}
        for name, taker in takers.items():
            if hasattr(backend, name):
                setattr(backend, name, partial(taker, getattr(backend, name)))

    def arrays(
        self, key: Hashable, names: Collection[str], make: Callable[[list[str]], Arrays]
    ) -> dict[str, np.ndarray]:
        """`make` is given the names that are not yet known under this key."""
        missing = [name for name in names if (self, key, name) not in self._shelf]
        made = make(missing) if missing else {}
        found = {name: self._shelf[self, key, name] for name in names if name not in missing}
        for name in missing:
            if name in made:
                found[name] = made[name]
                self._keep(key, name, made[name])
        return found

    def _keep(self, key: Hashable, name: str, x: np.ndarray) -> None:
        if name in self._passed_over:
            return
        if self._shelf.has_room_for(x.nbytes):
            self._shelf[self, key, name] = np.require(x, requirements="W")
        else:
            self.ran_out_of_disk = True

    @contextmanager
    def passing_over(self, names: Collection[str]) -> Iterator[None]:
        """While it lasts, these components are not kept."""
        self._passed_over = names
        try:
            yield
        finally:
            self._passed_over = ()

    def _run(
        self,
        run: Callable[..., Arrays],
        batch: ModelBatch,
        record: Collection[str] | None,
        edit: Edit | None,
    ) -> Any:
        # Which layers an export shows in a trial depends on the model that it is set beside.
        if edit is not None or (record is None and self.backend.info.exported):
            return run(batch, record, edit)
        key = digest(batch)
        if record is not None:
            return self.arrays(key, record, lambda missing: run(batch, missing, None))
        self.trials[key] += 1
        return self._once(("trial", self.trials[key]), run, batch, None, None)

    def _head(self, head: Callable[[ModelBatch], Head | None], batch: ModelBatch) -> Head | None:
        if (key := digest(batch)) not in self._heads:
            self._heads[key] = head(batch)
        return self._heads[key]

    def _once(self, what: Hashable, method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if (key := (self, what, digest(given, named))) not in self._shelf:
            self._shelf[key] = method(*given, **named)
        return self._shelf[key]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Pooled(ModelSubject):
    """Its layers are kept as one vector for each example. At every position, those of an image
    would take hundreds of times the room."""

    runs: _Runs

    def read(
        self, batch: Batch, components: Collection[str], patch: Patch | None = None
    ) -> Mapping[str, Array]:
        layers, rule = [name for name in components if name != LOGITS], self.rule
        if patch or not layers:
            return super().read(batch, components, patch)
        outputs, read = [LOGITS] * (LOGITS in components), super().read
        found: dict[str, Array] = {}

        def pooled(missing: list[str]) -> Arrays:
            with self.runs.passing_over(missing):
                found.update(read(batch, [*missing, *outputs]))
            return found

        given = [(x.batch, x.examples, rule.has_layers(x.examples)) for x in self.calls(batch)]
        key = digest(given, rule.pool, rule.opening, rule.drop_first, rule.first_dominates)
        rows = self.runs.arrays(key, layers, pooled)
        if outputs and LOGITS not in found:
            found.update(read(batch, outputs))
        return rows | found
