"""Collect: run each subject once over the inputs, and keep what the requests need of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from twinlens.lens.engine.activations import Activations, Predictions, chunk_rows
from twinlens.lens.engine.budget import Budget, Progress, Settings, part_of, unwatched
from twinlens.lens.engine.reducing import OutputReducer
from twinlens.lens.engine.store import Reader, Store
from twinlens.lens.pair_table_rules import pair_tables
from twinlens.lens.requests import Request, sides_of
from twinlens.lens.stats.devices import HOST, Device
from twinlens.lens.subjects import LOGITS, Inputs, Opened, RowIndex, Side, Subject, by_subject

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
    if not budget.together:  # the outputs are stored too
        size += (
            _ACTIVATION_BYTES * inputs.output_rows * (sum(widths.values()) - sum(layers.values()))
        )
    saved = all(subject.saved for subject in subjects.values())
    index = inputs.index if saved or size > _MOST_STORED * budget.half else None
    outputs = [request for request in requests if request.kind.behavioural]

    room = budget.for_storing
    with Store(3 * room // 4, size if index is None else 0) as store, Store(room // 4) as few:
        unseen = settings.inspect_rows and not layers and inputs.identities is None
        reducer = OutputReducer(outputs, subjects, settings, few, budget.half, fingerprinted=unseen)
        if index is not None:
            rows = output_rows = index
            readers = _readers_in_place(opened, list(widths), device)
            reducer.add_all(rows, readers, progress)
        elif budget.together:
            rows, output_rows = _run(opened, list(widths), store, reducer, progress)
            readers = store.readers()
        else:
            rows, output_rows = _run_in_turn(opened, list(widths), store, budget, progress)
            readers = store.readers()
            reducer.add_all(output_rows, readers, unwatched)
        predictions = reducer.predictions(output_rows)

    activations = Activations(
        rows,
        {side: readers[side] for side in layers},
        layers,
        device,
        rerun=index is not None and not saved,
        tables=pair_tables(subjects),
    )
    return activations, predictions


def _run(
    opened: Opened,
    sides: Sequence[Side],
    store: Store,
    reducer: OutputReducer | None,
    progress: Progress,
) -> tuple[RowIndex, RowIndex]:
    """One pass over the inputs. It gives the rows of the layers, and those of the outputs.

    With no `reducer`, outputs are stored whole.
    """
    wanted, seen = by_subject(sides), 0
    rows: list[RowIndex] = []
    output_rows: list[RowIndex] = []
    for batch in opened.inputs.batches():
        of_outputs, outputs = batch.of_outputs, {}
        for name, components in wanted.items():
            found = dict(opened.subjects[name].read(batch, components))
            if LOGITS in found:
                outputs[Side(name, LOGITS)] = found.pop(LOGITS)
            store.add(name, batch.ids, {Side(name, layer): x for layer, x in found.items()})
        if reducer:
            reducer.add(of_outputs, {side: x.__getitem__ for side, x in outputs.items()})
        else:
            for side, scores in outputs.items():
                size = chunk_rows(2**26, _ACTIVATION_BYTES * scores.shape[1])
                for start in range(0, len(of_outputs), size):
                    some = slice(start, start + size)
                    store.add(side, of_outputs.ids[some], {side: scores[some]})
        rows.append(batch[:])  # without its content
        output_rows += [] if batch.outputs is None else [batch.outputs]
        seen += len(batch)
        progress(min(0.99, seen / max(1, opened.inputs.rows)))
    progress(1)
    whole = RowIndex.joined(rows)
    return whole, RowIndex.joined(output_rows) if output_rows else whole


def _run_in_turn(
    opened: Opened, sides: Sequence[Side], store: Store, budget: Budget, progress: Progress
) -> tuple[RowIndex, RowIndex]:
    """For models that do not fit in memory together."""
    names = list(by_subject(sides))
    for number, name in enumerate(names):
        budget.keep_only(opened.subjects, [name])
        own = [side for side in sides if side.subject == name]
        rows = _run(opened, own, store, None, part_of(progress, number, len(names)))
    return rows


def _readers_in_place(opened: Opened, sides: Sequence[Side], device: Device) -> dict[Side, Reader]:
    readers: dict[Side, Reader] = {}
    for name, components in by_subject(sides).items():
        subject = opened.subjects[name]
        take: Callable[[str, np.ndarray], np.ndarray]
        take = subject.take if subject.saved else Rerun(subject, components, opened.inputs).take
        for component in components:
            there = device != HOST and component != LOGITS
            readers[Side(name, component)] = partial(
                subject.take_on_device if there else take, component
            )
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
