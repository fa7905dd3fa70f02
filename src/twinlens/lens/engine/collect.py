"""Collect: run each subject once over the inputs, and keep what the requests need of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from twinlens.lens.backends import factored
from twinlens.lens.backends.base import Factoring, Head, OnDevice, release
from twinlens.lens.backends.factored import FactoredLogits
from twinlens.lens.components import LOGITS, Side, by_subject
from twinlens.lens.engine.activations import Activations, Predictions
from twinlens.lens.engine.budget import Budget, Progress, Settings, part_of
from twinlens.lens.engine.reducing import OutputReducer
from twinlens.lens.engine.store import Reader, Store
from twinlens.lens.pair_table_rules import pair_tables
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.row_index import Inputs, RowIndex
from twinlens.lens.stats.devices import HOST, Array, Device
from twinlens.lens.subjects import Opened, Subject

_ACTIVATION_BYTES = 4
_MOST_STORED = 4
"""Times the memory that there is for them. Checkpoints whose rows take more are run again."""


def collect(
    opened: Opened,
    requests: Sequence[Request],
    settings: Settings,
    budget: Budget,
    progress: Progress,
    device: Device = HOST,
) -> tuple[Activations, Predictions]:
    """Saved arrays stay where they are. Checkpoints that are far too large for memory are
    cheaper to run again than to store."""
    subjects, inputs = opened.subjects, opened.inputs
    widths = {side: subjects[side.subject].widths[side.component] for side in sides_of(requests)}
    layers = {side: width for side, width in widths.items() if side.component != LOGITS}
    size = _ACTIVATION_BYTES * inputs.rows * sum(layers.values())
    saved = all(subject.info.saved for subject in subjects.values())
    index = inputs.index if saved or size > _MOST_STORED * budget.half else None
    outputs = [request for request in requests if request.kind.behavioural]

    # Each level would run a checkpoint again, so what is broken down is stored whatever its size.
    by_level = sides_of(each for each in requests if each.broken_down) if opened.by else []
    kept = [side for side in layers if index is None or (side in by_level and not saved)]

    room, size = (
        budget.for_storing,
        _ACTIVATION_BYTES * inputs.rows * sum(map(layers.__getitem__, kept)),
    )
    with Store(5 * room // 8, size) as store, Store(room // 8) as few:
        unseen = settings.inspect_rows and not layers and inputs.identities is None
        reducer = OutputReducer(
            outputs,
            subjects,
            settings,
            few,
            budget.half,
            fingerprinted=unseen,
            first_predictions_apart=opened.first_predictions_apart,
        )
        unkept = [side for side in widths if side not in kept] if index is not None else []
        readers = _readers_in_place(opened, unkept, device)
        if index is not None and not kept:
            rows = output_rows = index
            reducer.add_all(rows, readers, progress)
        else:
            turns = _turns(opened, [x for x in widths if x in kept or x not in layers], budget)
            rows, output_rows = _run_in_turn(opened, turns, store, reducer, budget, progress)
            readers |= store.readers()
        predictions = reducer.predictions(output_rows)

    opened.after_running()
    activations = Activations(
        rows,
        {side: readers[side] for side in layers},
        layers,
        device,
        rerun=not saved and index is not None and not (kept and len(kept) == len(layers)),
        tables=pair_tables(subjects),
    )
    return activations, predictions


def _turns(opened: Opened, sides: Sequence[Side], budget: Budget) -> list[list[Side]]:
    """What is read in each pass over the inputs. A model that can be released has its own pass,
    so that only one is in memory, and its outputs are kept until the last pass.

    It joins the last pass if the inputs allow only one; or if it fits, and its outputs would be a
    whole vocabulary for each token.
    """
    alone: list[list[Side]] = []
    last: list[Side] = []
    wanted = by_subject(sides)
    named = [name for name in wanted if opened.subjects[name].info.releasable]
    for name, components in wanted.items():
        subject, own = opened.subjects[name], [Side(name, each) for each in components]
        apart = name in named[:-1] and not opened.inputs.one_pass
        if apart and budget.together and LOGITS in components:
            narrow = subject.widths[LOGITS] < factored.FEWEST_CLASSES
            apart = narrow or isinstance(subject.backend, Factoring)
        if apart:
            alone.append(own)
        else:
            last += own
    return [*alone, last]


def _run_in_turn(
    opened: Opened,
    turns: Sequence[Sequence[Side]],
    store: Store,
    reducer: OutputReducer,
    budget: Budget,
    progress: Progress,
) -> tuple[RowIndex, RowIndex]:
    """It gives the rows of the layers, and those of the outputs."""
    with Store(budget.for_storing // 4) as kept:
        heads: dict[Side, Head] = {}

        def keep(rows: RowIndex, outputs: Mapping[Side, Array]) -> None:
            for side, x in outputs.items():
                if isinstance(x, FactoredLogits):
                    heads[side] = x.head
                kept.add(side, rows.ids, {side: x.states if side in heads else x})

        for number, sides in enumerate(turns[:-1]):
            budget.keep_only(opened.subjects, by_subject(sides))
            _run(opened, sides, store, keep, part_of(progress, number, len(turns)))
            release(opened.subjects[sides[0].subject].backend)
        earlier = kept.readers()

    def of_earlier(side: Side, ids: np.ndarray, places: Any) -> Array:
        x = earlier[side](ids[places])
        return heads[side](x) if side in heads else x

    def reduce(rows: RowIndex, outputs: Mapping[Side, Array]) -> None:
        readers: dict[Side, Reader] = {
            side: partial(of_earlier, side, rows.ids) for side in earlier
        }
        reducer.add(rows, readers | {side: x.__getitem__ for side, x in outputs.items()})

    return _run(opened, turns[-1], store, reduce, part_of(progress, len(turns) - 1, len(turns)))


def _run(
    opened: Opened,
    sides: Sequence[Side],
    store: Store,
    take_outputs: Callable[[RowIndex, Mapping[Side, Array]], None],
    progress: Progress,
) -> tuple[RowIndex, RowIndex]:
    """One pass over the inputs."""
    wanted, seen = by_subject(sides), 0
    rows: list[RowIndex] = []
    output_rows: list[RowIndex] = []
    for batch in opened.inputs.batches():
        outputs = {}
        for name, components in wanted.items():
            found = dict(opened.subjects[name].read(batch, components))
            if LOGITS in found:
                outputs[Side(name, LOGITS)] = found.pop(LOGITS)
            if found:
                store.add(name, batch.ids, {Side(name, layer): x for layer, x in found.items()})
        take_outputs(batch.of_outputs, outputs)
        rows.append(batch[:])  # without its content
        output_rows += [] if batch.outputs is None else [batch.outputs]
        seen += len(batch.of_outputs)
        progress(min(0.99, seen / max(1, opened.inputs.output_rows)))
    progress(1)
    whole = RowIndex.joined(rows)
    return whole, RowIndex.joined(output_rows) if output_rows else whole


def _readers_in_place(opened: Opened, sides: Sequence[Side], device: Device) -> dict[Side, Reader]:
    readers: dict[Side, Reader] = {}
    for name, components in by_subject(sides).items():
        subject = opened.subjects[name]
        backend = subject.backend
        take = (
            subject.take if subject.info.saved else Rerun(subject, components, opened.inputs).take
        )
        for component in components:
            there = device != HOST and component != LOGITS and isinstance(backend, OnDevice)
            read = cast(OnDevice, backend).take_on_device if there else take
            readers[Side(name, component)] = partial(read, component)
    return readers


class Rerun:
    """A model that is run whenever rows are wanted. It keeps all its layers on the latest ones."""

    def __init__(self, subject: Subject, components: Sequence[str], inputs: Inputs) -> None:
        self._subject, self._components, self._inputs = subject, components, inputs
        self._ids = np.empty(0, np.int64)
        self._found: Mapping[str, np.ndarray] = {}

    def take(self, component: str, ids: np.ndarray) -> np.ndarray:
        if not np.isin(ids, self._ids).all():
            self._ids, self._found = np.unique(ids), {}
            parts = list(self._parts())
            self._found = {
                name: np.concatenate([x.pop(name) for x in parts]) for name in self._components
            }
        return np.asarray(self._found[component][np.searchsorted(self._ids, ids)])

    def _parts(self) -> Iterator[dict[str, np.ndarray]]:
        for batch in self._inputs.holding(self._ids):
            wanted = np.isin(batch.ids, self._ids)
            found = self._subject.read(batch, self._components)
            yield {name: x[wanted] for name, x in found.items()}
