"""What a running model offers beyond activations: attention, patches and gradients, as rows."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np
import scipy

from twinlens.errors import InputError, Undefined
from twinlens.lens.sources import pooling
from twinlens.lens.sources.models.batches import ASKED, rows_of
from twinlens.lens.sources.models.subject import ModelSubject, Piece, no_and_yes
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.subjects import LOGITS, Batch, Rows, Runnable, draws, look_like_probabilities


class RunnableModel(ModelSubject, Runnable):
    """A masked language model is patched and differentiated on masked text."""

    @cached_property
    def attention_layers(self) -> list[str]:
        return list(self.probe.model.attention(self.probe.batch, self.probe.examples))

    @property
    def totals(self) -> list[str]:
        return self.probe.model.totals(self.probe.batch)

    @property
    def positions_per_row(self) -> int:
        most = max(prod(self.probe.positions(name)) for name in self.probe.shapes)
        return 1 if self.pool in ("positions", "words") else most

    def _real(self, name: str, x: Any, given: Any) -> np.ndarray:
        """Examples × positions, for an activation in one of `pooling`'s layouts."""
        shape = (len(x), 1 if x.ndim == 2 else x.shape[1] if x.ndim == 3 else prod(x.shape[2:]))
        real = None if x.ndim == 2 else self.real(name, given, shape[1])
        real = np.ones(shape, bool) if real is None else real
        if name == LOGITS and self.probe.masks:
            asked = to_numpy(given[ASKED], ASKED)
            real = real & np.pad(asked, [(0, 0), (shape[1] - asked.shape[1], 0)])
        return real

    def _own_rows(self, name: str, x: np.ndarray, given: Any, piece: Piece) -> Rows:
        real = self._real(name, x, given)
        return Rows(pooling.by_position(x)[real], *_places(real, piece))

    def _predictions(self, logits: np.ndarray, given: Any, piece: Piece) -> Rows:
        if self.probe.multi_label:
            return Rows(
                (logits > 0).ravel().astype(int), *_places(np.ones(logits.shape, bool), piece)
            )
        rows = self._own_rows(LOGITS, logits.argmax(axis=-1, keepdims=True), given, piece)
        return rows._replace(values=rows.values[:, 0])

    def _where(self, name: str, x: np.ndarray, given: Any, piece: Piece) -> Rows:
        """For each number of a component's rows, its index in the model's own array."""
        index = self.probe.arrange(name, np.arange(x.size).reshape(x.shape), len(piece.counts))
        return self._own_rows(name, index, given, piece)

    def look(self, batch: Batch, names: Collection[str]) -> dict[str, Rows]:
        layers = [name for name in names if name in self.widths]
        parts: dict[str, list[Rows]] = {name: [] for name in names}
        for piece, given in self.pieces(batch, masked=bool(layers)):
            found = self.probe.run(given, layers) if layers else {}
            if len(layers) < len(names):
                found |= self.probe.model.attention(given, len(piece.counts))
            for name in names:
                if name not in found:
                    raise InputError(f"{self.probe.model.name} gives {name} only for some batches.")
                if name == LOGITS:
                    parts[name].append(self._predictions(found[name], given, piece))
                elif name in layers:
                    parts[name].append(self._own_rows(name, found[name], given, piece))
                else:
                    real = self._real(name, found[name][:, 0], given)
                    weights = found[name].swapaxes(1, 2)[real]
                    parts[name].append(Rows(weights, *_places(real, piece)))
        return {name: _joined(rows) for name, rows in parts.items()}

    def patched(self, batch: Batch, layer: str, values: np.ndarray) -> np.ndarray:
        model, predictions = self.probe.model, []
        if reason := model.fixed(layer, self.probe.batch):
            raise Undefined(reason)

        def edit(_: str, x: np.ndarray, given: Any, piece: Piece) -> np.ndarray:
            nonlocal values
            index, changed = self._where(layer, x, given, piece).values, x.flatten()
            changed[index], values = values[: len(index)], values[len(index) :]
            return changed.reshape(x.shape)

        for piece, given in self.pieces(batch, masked=True):
            with model.patching(given, [layer], partial(edit, given=given, piece=piece)):
                logits = self.probe.run(given, [LOGITS])[LOGITS]
            predictions.append(self._predictions(logits, given, piece).values)
        return np.concatenate(predictions)

    def singly(self, batch: Batch) -> Iterator[Batch]:
        for piece in batch.content:
            for place in np.flatnonzero(piece.counts).tolist():
                one = piece.some(np.array([place]), rows_of(piece.part.content, [place]))
                rows = batch[np.isin(batch.examples, one.part.numbers)]  # type: ignore[arg-type]
                outputs = batch.of_outputs[: one.counts_of_outputs[0]]  # only their number matters
                yield Batch(**vars(rows), content=[one], outputs=outputs)

    def states(self, batch: Batch, layers: Collection[str]) -> dict[str, np.ndarray]:
        ((_, given),) = self.pieces(batch, masked=True)
        found = self.probe.model(given, layers)
        return {layer: found[layer] for layer in layers}

    def read_with(self, batch: Batch, name: str, states: Mapping[str, np.ndarray]) -> np.ndarray:
        model = self.probe.model
        if reason := next(filter(None, (model.fixed(x, self.probe.batch) for x in states)), ""):
            raise Undefined(reason)

        def edit(layer: str, own: np.ndarray) -> np.ndarray:
            if own.shape != states[layer].shape:
                raise Undefined(f"the models hold {layer} in different shapes")
            return states[layer]

        with model.patching(self.probe.batch, states, edit) if states else nullcontext():
            return self.read(batch, [name])[name]

    def gradients(
        self, batch: Batch, layers: Collection[str], seed: int
    ) -> dict[str, np.ndarray | Undefined]:
        model = self.probe.model
        found: dict[str, np.ndarray | Undefined] = {
            layer: Undefined(why)
            for layer in layers
            if (why := model.fixed(layer, self.probe.batch))
        }
        if not (free := [layer for layer in layers if layer not in found]):
            return found
        try:
            parts = [self._slopes(free, *each, seed) for each in self.pieces(batch, masked=True)]
        except Undefined as reason:
            return found | dict.fromkeys(
                free, Undefined(f"{model.name} gives no gradient ({reason})")
            )
        return found | {name: np.concatenate([part[name] for part in parts]) for name in free}

    def _slopes(
        self, layers: list[str], piece: Piece, given: Any, seed: int
    ) -> dict[str, np.ndarray]:
        def at_outputs(logits: np.ndarray) -> np.ndarray:
            if self.probe.multi_label:
                chances = draws(*_places(np.ones(logits.shape, bool), piece), seed)
                return _slope_of_drawn(no_and_yes(logits), chances)[:, 1].reshape(logits.shape)
            index, examples, positions = self._where(LOGITS, logits, given, piece)
            slope = np.zeros(logits.size, logits.dtype)
            slope[index] = _slope_of_drawn(logits.ravel()[index], draws(examples, positions, seed))
            return slope.reshape(logits.shape)

        model, found = self.probe.model, {}
        for name, own in model.gradients(given, layers, at_outputs).items():
            slope = self.probe.arrange(name, own, len(piece.counts))
            found[name] = self._rows(name, slope, given, piece)
            # To move a mean is to move each of its positions, so their slopes add.
            if self.pool == "words":
                found[name] *= np.concatenate([m.sum(axis=1) for m in self.members(piece)])[:, None]
            if self.pool == "mean":
                found[name] *= self._real(name, slope, given).sum(axis=1, keepdims=True)
                if np.linalg.norm(found[name]) <= 1e-4 * np.linalg.norm(slope):
                    found[name][:] = 0  # those of keys cancel, and rounding must not pass for F
        return found


def _slope_of_drawn(scores: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The gradient of log p(c) at each row's scores, for a class c drawn from p."""
    if len(scores) and look_like_probabilities(scores):
        raise Undefined("its outputs are probabilities; return the scores before softmax")
    p = scipy.special.softmax(scores, axis=1)
    totals = p.cumsum(axis=1, dtype=np.float64)
    drawn = np.count_nonzero(totals < chances[:, None] * totals[:, -1:], axis=1)
    p[np.arange(len(p)), drawn] -= 1
    return np.asarray(-p)


def _places(real: np.ndarray, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
    """Each real position's example, and its place in it, whichever side the padding is on."""
    return piece.part.numbers[np.nonzero(real)[0]], (real.cumsum(axis=1) - 1)[real]


def _joined(parts: Iterable[Rows]) -> Rows:
    """Attention is as long as its part's padding, so the shorter are filled out with zeros."""
    values, examples, positions = zip(*parts, strict=True)
    if values[0].ndim == 3:
        longest = max(each.shape[2] for each in values)
        values = tuple(np.pad(x, [(0, 0), (0, 0), (0, longest - x.shape[2])]) for x in values)
    return Rows(*map(np.concatenate, (values, examples, positions)))
