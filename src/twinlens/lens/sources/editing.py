"""Running a subject with some of its activations changed, as `capture` is asked to.

An edit acts on rows × features: every position that is not padding, of all the inputs, in their
order. So its result does not depend on how they are batched. Some backends can only write values,
so each edited layer is read in a pass of its own, in forward order and with the earlier edits in
place, and what is to go in its place is written in the passes after that.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import psutil

from twinlens.errors import InputError, Undefined, counted, listing
from twinlens.lens.backends.infer import gap
from twinlens.lens.components import LOGITS
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.row_index import Batch, Rows
from twinlens.lens.sources.model_subject import ModelSubject
from twinlens.lens.stats.devices import Array, to_host
from twinlens.lens.subjects import Patch, Subject, layers_of
from twinlens.support.patterns import select
from twinlens.support.randomness import stream
from twinlens.support.sizes import in_bytes

Change = str | np.ndarray | Callable[[np.ndarray], Any]
"""`"zero"`, `"mean"`, the values to put in, or a function that gives them."""

_NAMED = {"zero": "set to zero", "mean": "set to its mean"}
_CHOICES = "Give 'zero', 'mean', an array or a function."
_COPIES = 5
"""Of a layer's rows, held at once while a function is applied to them."""
_ROUNDING = 0.02
"""How far a written row may move, as a share of its length. bfloat16 keeps 8 bits."""


def checked_edits(edit: Any) -> dict[str, Change]:
    """What can be checked before the model is opened."""
    if edit is None:
        return {}
    if not isinstance(edit, Mapping) or not all(isinstance(name, str) for name in edit):
        raise InputError("Give edit by the layers' names, as in edit={'layer2.key': 'zero'}.")
    if LOGITS in edit:
        raise InputError(f"Nothing comes after {LOGITS}. Capture them, and change that array.")
    changes: dict[str, Change] = {}
    for name, change in edit.items():
        if isinstance(change, bool | None) or (isinstance(change, str) and change not in _NAMED):
            raise InputError(f"The edit of {name} is {change!r}. {_CHOICES}")
        is_array = not (isinstance(change, str) or callable(change))
        changes[name] = _finite(change, f"The edit of {name}") if is_array else change
    return changes


def by_layer(subject: Subject, edits: Mapping[str, Change]) -> dict[str, Change]:
    """With each pattern replaced by the layers that it fits."""
    if edits and subject.info.saved:
        raise InputError("Saved activations have no network to edit. Pass the model itself.")
    changes: dict[str, Change] = {}
    for pattern, change in edits.items():
        if pattern in subject.info.attention_layers:
            raise InputError(
                f"{pattern} holds attention weights, which cannot be edited. Edit the queries or "
                "keys that they come from, or the values that they weigh."
            )
        try:
            layers = select(layers_of(subject), [pattern], "The subject")
        except InputError as error:
            hint = " To edit a layer that is not captured by default, name it in layers= too."
            raise InputError(f"{error}{hint * isinstance(subject, ModelSubject)}") from None
        if twice := [layer for layer in layers if layer in changes]:
            raise InputError(f"{twice[0]} is given two edits. Give it one.")
        changes |= dict.fromkeys(layers, change)
    return changes


def described(changes: Mapping[str, Change]) -> Iterator[str]:
    """For the line on how the subject was read."""
    layers: dict[str, list[str]] = {}
    for layer, change in changes.items():
        other = "passed through a function" if callable(change) else "replaced"
        layers.setdefault(_NAMED[change] if isinstance(change, str) else other, []).append(layer)
    for done, names in layers.items():
        yield f"{listing(names)} {done}"


def read_edited(
    subject: Subject, batches: Sequence[Batch], names: Sequence[str], changes: Mapping[str, Change]
) -> Iterator[Mapping[str, Array]]:
    """For each batch, what `Subject.read` gives with these changes made."""
    runs = [(subject, names)]
    if isinstance(subject, ModelSubject) and subject.model.fills_in_masks:
        # As without edits, its layers are of the text itself and its logits of the masked text.
        runs = [(replace(subject, masks_tokens=False), [x for x in names if x != LOGITS])]
        runs += [(subject, [LOGITS])] * (LOGITS in names)
    try:
        edited = [(_EditedRun.of(own, batches, changes), wanted) for own, wanted in runs]
    except Undefined as reason:
        raise InputError(
            f"The edit cannot be made: {reason}. Edit another layer, or write a backend that "
            "applies this edit."
        ) from None
    for number in range(len(batches)):
        yield {name: x for run, wanted in edited for name, x in run.read(number, wanted).items()}


@dataclass(frozen=True)
class _EditedRun:
    subject: Subject
    batches: Sequence[Batch]
    written: dict[str, Sequence[np.ndarray]] = field(default_factory=dict)
    """For the layers so far, and for each batch: its rows, or one vector for them all."""

    @staticmethod
    def of(
        subject: Subject, batches: Sequence[Batch], changes: Mapping[str, Change]
    ) -> "_EditedRun":
        layers = _in_forward_order(subject, batches[0], list(changes))
        _require_effect(subject, batches, layers)
        run = _EditedRun(subject, batches)
        for layer in layers:
            run.written[layer] = run._replacements(layer, changes[layer])
        run._require_written()
        return run

    def read(self, number: int, names: Sequence[str]) -> Mapping[str, Array]:
        return self.subject.read(self.batches[number], names, self._patch(number))

    def _patch(self, number: int) -> Patch | None:
        rows = {layer: by_batch[number] for layer, by_batch in self.written.items()}
        return Patch(rows, every_position=True) if rows else None

    def _look(self, number: int, layers: Sequence[str]) -> Mapping[str, Rows]:
        batch = self.batches[number]
        return self.subject.look(batch, layers, self._patch(number), every_position=True)

    def _pass(self, layer: str) -> Iterator[Rows]:
        return (self._look(number, [layer])[layer] for number in range(len(self.batches)))

    def _replacements(self, layer: str, change: Change) -> Sequence[np.ndarray]:
        if callable(change):
            return self._through(layer, change, f"The result of the function for {layer}")
        if isinstance(change, np.ndarray) and change.ndim > 1:
            return self._through(layer, lambda rows: change, f"The edit of {layer}")
        owner = self.subject.model if isinstance(self.subject, ModelSubject) else self.subject
        width = owner.info.components[layer].width  # before any flattening
        if isinstance(change, str):
            change = self._mean(layer) if change == "mean" else np.zeros(width)
        if change.shape not in ((), (width,)):
            raise InputError(
                f"The edit of {layer} has {counted(len(change), 'value')}, but the layer has "
                f"{counted(width, 'feature')}. Give one for each, or rows × features."
            )
        return [np.broadcast_to(change, width)] * len(self.batches)

    def _mean(self, layer: str) -> np.ndarray:
        total, count = np.zeros(1), 0
        for rows in self._pass(layer):
            total = total + rows.values.sum(axis=0, dtype=np.float64)
            count += len(rows.values)
        return _finite(total / count, f"The mean of {layer}")

    def _through(
        self, layer: str, function: Callable[[np.ndarray], Any], what: str
    ) -> list[np.ndarray]:
        """The function is called once, on the rows of all the batches in the inputs' order."""
        parts, size, room = [], 0, psutil.virtual_memory().available / _COPIES
        for rows in self._pass(layer):
            parts.append(rows)
            if (size := size + rows.values.nbytes) > room:
                raise InputError(
                    f"The edit of {layer} needs all its rows at once, and they take over "
                    f"{in_bytes(size)}. Give fewer inputs at a time."
                )
        order = np.argsort(np.concatenate([rows.examples for rows in parts]), kind="stable")
        ends = np.cumsum([len(rows.values) for rows in parts])
        given = np.concatenate([rows.values for rows in parts])[order]
        parts.clear()

        changed = _finite(function(given), what)
        if changed.shape != given.shape:
            raise InputError(
                f"{what} has the shape {changed.shape}, but the layer has {given.shape}. Give a "
                "row for each position that is not padding, before any pooling."
            )
        return np.split(changed[np.argsort(order)], ends[:-1])

    def _require_written(self) -> None:
        """A backend may show a layer as it was before the edit, or hold it in whole numbers."""
        for layer, rows in self._look(0, list(self.written)).items():
            due = np.broadcast_to(self.written[layer][0], rows.values.shape)
            if gap(rows.values.astype(np.float64), due.astype(np.float64)) > _ROUNDING:
                raise Undefined(f"the model does not give {layer} back as it was written")


def _finite(values: Any, what: str) -> np.ndarray:
    """NaN would not do even on purpose, since llama.cpp's backend takes it for no edit."""
    if values is None:
        raise InputError(f"{what} is None. Return the new rows.")
    x = to_numpy(values, what)
    if x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise InputError(f"{what} holds something other than finite real numbers. Give only those.")
    return x


def _in_forward_order(subject: Subject, batch: Batch, layers: Sequence[str]) -> list[str]:
    """A model may list its layers in another order: Hugging Face's hidden states come after its
    modules. So the order is that in which it asks for its edits."""
    listed = [layer for layer in subject.widths if layer in layers]
    if not isinstance(subject, ModelSubject):
        return listed
    reached: list[str] = []

    def note(layer: str, x: np.ndarray) -> np.ndarray:
        reached.append(layer)
        return x

    call = next(subject.calls(batch))
    subject.activations(call, listed, [], {layer: partial(note, layer) for layer in listed})
    for layer in listed:
        if layer not in reached and len(listed) > 1:
            raise InputError(f"{layer} is also edited under another name. Give it one edit.")
        if reached.count(layer) != 1:
            raise Undefined(f"the model does not pass through {layer} exactly once")
    return reached


def _require_effect(subject: Subject, batches: Sequence[Batch], layers: Sequence[str]) -> None:
    """A model may go on with something other than what a layer returns, such as an LSTM's last
    state. An edit there would pass for one that does no harm. So noise is put in each layer, and
    something else must move. Without outputs, nothing need come after a layer."""
    doubted = list(layers) if LOGITS in subject.widths else []
    names = [*layers_of(subject), LOGITS]
    for batch in batches:
        if not doubted:
            return
        found = subject.look(batch, doubted, every_position=True)
        own = {layer: rows.values for layer, rows in found.items()}
        usual = subject.read(batch, names, Patch(own, every_position=True))
        for layer, x in own.items():
            noise = stream("trial edit").standard_normal(x.shape) * (1 + np.nan_to_num(x).std())
            moved = subject.read(batch, names, Patch({layer: noise}, every_position=True))
            if not all(_same(usual[name], moved[name]) for name in names if name != layer):
                doubted.remove(layer)
                if _same(usual[LOGITS], moved[LOGITS]):
                    subject.notes.say(f"noise in {layer} did not reach the outputs")
    if doubted:
        raise Undefined(f"neither the outputs nor any other captured layer depend on {doubted[0]}")


def _same(x: Array, y: Array) -> bool:
    return np.array_equal(to_host(x[:]), to_host(y[:]), equal_nan=True)
