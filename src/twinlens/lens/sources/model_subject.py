"""A model as a subject: it is run on a batch of examples, and the positions that count are rows."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens import pooling
from twinlens.lens.backends.base import HEAD_INPUT, NEXT, Attending, Differentiable, Edit, Head
from twinlens.lens.backends.batches import ASKED, rows_of, size_of
from twinlens.lens.backends.factored import FactoredLogits
from twinlens.lens.backends.infer import few_examples
from twinlens.lens.classes import ClassNumbers
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.batching import Piece, Targets
from twinlens.lens.inputs.examples import Part
from twinlens.lens.inputs.models import Model
from twinlens.lens.inputs.rows import SEVERAL_ROWS, RowRule
from twinlens.lens.inputs.token_text import one_token_text
from twinlens.lens.inputs.words import Words
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.row_index import Batch, Rows, draws
from twinlens.lens.sources.output_rows import no_and_yes, slope_of_drawn
from twinlens.lens.stats.devices import Array
from twinlens.lens.subjects import Patch, Subject


class Call(NamedTuple):
    """One run of the model."""

    piece: Piece
    batch: Any

    @property
    def examples(self) -> np.ndarray:
        return self.piece.part.origins


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSubject(Subject):
    """A masked language model's predictions come from a second run, with some tokens masked. It is
    also looked into, patched and differentiated on that masked text."""

    rule: RowRule
    words: Words
    class_numbers: ClassNumbers
    columns: np.ndarray | None
    """Those of its logits that are compared, in order, if not all as they are."""
    outputs_apart: bool
    """Whether the outputs have rows of their own, as when layers are pooled but each position has
    a prediction."""
    masks_tokens: bool = True
    """If not, even a masked language model is looked into and patched on the text as it is."""
    _run_early: dict[Part, list[dict[str, np.ndarray]]] = field(default_factory=dict)
    """What the latest part gave, if it had to be run for its rows to be counted."""

    @property
    def model(self) -> Model:
        return self.rule.model

    @property
    def positions_per_row(self) -> int:
        model = self.model
        sizes = (
            model.positions_in(model.first, name) or prod(component.positions)
            for name, component in model.info.components.items()
        )
        return 1 if self.rule.pool in SEVERAL_ROWS else max(sizes)

    @cached_property
    def attention_layers(self) -> Sequence[str]:
        if not isinstance(self.backend, Attending):
            return ()
        few = few_examples(self.model.first, self.model.encoder.supplies.mask)
        return list(self.backend.attention(self.model.for_backend(few, np.arange(size_of(few)))))

    @cached_property
    def head(self) -> Head | None:
        head, columns = self.model.head(), self.columns
        if head is None or columns is None:
            return head
        return lambda states: head(states)[:, columns]

    def answer(self, prediction: int) -> str:
        encoder = self.model.encoder
        if encoder.text is None or prediction >= (encoder.vocabulary or 0):
            return super().answer(prediction)
        text = one_token_text(encoder.text.tokenizer, prediction)
        return text if text.strip() else text.replace(" ", "␣").replace("\n", "↵")

    def context(self, example: str, position: int) -> str:
        if self.model.text is None or not self.model.has_targets:
            return ""
        return self.model.text.context(example, position + (self.info.predicts == NEXT))

    # Running it

    def calls(self, batch: Batch) -> Iterator[Call]:
        for piece in batch.content:
            for some, given in self.model.batches(piece.part.content):
                texts = piece.part.content[some] if self.model.on_texts else None
                yield Call(piece.some(some, texts), given)

    def masked(self, call: Call) -> Call:
        model = self.model
        if not (model.fills_in_masks and self.masks_tokens):
            return call
        masked = model.encoder.masked(call.batch, self.rule.skipped(LOGITS), model.seed)
        return call._replace(batch=masked)

    def _run(
        self, call: Call, record: Collection[str], edit: Edit | None = None
    ) -> dict[str, np.ndarray]:
        found = self.model.run(call.batch, call.examples, record, edit)
        if LOGITS in found and self.columns is not None:
            found[LOGITS] = found[LOGITS][..., self.columns]
        return found

    def activations(
        self, call: Call, layers: Sequence[str], outputs: Sequence[str], edit: Edit | None = None
    ) -> dict[str, np.ndarray]:
        """At every position, padding included."""
        if self.model.fills_in_masks and not edit:
            return self._run(call, layers) | self._run(self.masked(call), outputs)
        return self._run(self.masked(call), [*layers, *outputs], edit)

    def _edits(self, patch: Patch | None) -> Callable[[Call], Edit | None]:
        """For each call in turn, the edit that puts in its share of the patch's rows."""
        if patch is None:
            return lambda call: None
        left = dict(patch.layers)

        def put_in(layer: str, call: Call, x: np.ndarray) -> np.ndarray:
            index = self._index_of_rows(layer, x, call, every=patch.every_position).values
            if (rows := left[layer]).ndim == 1:
                rows = np.broadcast_to(rows, (len(index), len(rows)))
            else:
                rows, left[layer] = rows[: len(index)], rows[len(index) :]
            if rows.shape != index.shape:
                raise Undefined(f"the models hold {layer} in different shapes")
            changed = x.flatten()
            changed[index] = rows
            return changed.reshape(x.shape)

        return lambda call: {layer: partial(put_in, layer, call) for layer in left}

    # Rows, as they are scored

    def read(
        self, batch: Batch, components: Collection[str], patch: Patch | None = None
    ) -> Mapping[str, Array]:
        head = self.head if LOGITS in components else None
        outputs = [HEAD_INPUT if head else LOGITS] * (LOGITS in components)
        layers = [name for name in components if name != LOGITS]
        whole_part = batch.content[0].part if len(batch.content) == 1 else None
        early = self._run_early.pop(whole_part, []) if whole_part else []
        edits = self._edits(patch)
        parts: dict[str, list[np.ndarray]] = {name: [] for name in (*layers, *outputs)}
        for number, call in enumerate(self.calls(batch)):
            wanted = layers if self.rule.has_layers(call.examples).any() else []
            if early and not (head or patch or self.model.fills_in_masks):
                found = early[number]
            else:
                found = self.activations(call, wanted, outputs, edits(call))
            for name in (*wanted, *outputs):
                parts[name].append(self._checked_rows(name, found[name], call))
        rows: dict[str, Array] = {name: _joined(own) for name, own in parts.items() if own}
        if head:
            rows[LOGITS] = FactoredLogits(rows.pop(HEAD_INPUT), head, self.widths[LOGITS])
        return rows

    def _checked_rows(self, name: str, x: np.ndarray, call: Call) -> np.ndarray:
        if name in (LOGITS, HEAD_INPUT):
            x, counts = self._output_rows(x, call), call.piece.counts_of_outputs
            if self.outputs == "classes":
                x = self.class_numbers.of(x[:, 0], self.model.name)[:, None]
        else:
            x, counts = self._layer_rows(name, x, call), call.piece.counts
        due = (int(counts.sum()), self.widths.get(name, x.shape[1]))
        if x.shape != due:
            raise InputError(
                f"{self.model.name}/{name} gave {x.shape} rows × features where {due} were due: it "
                "changes from batch to batch, or the subjects' masks differ. Leave that layer out, "
                "or pool it."
            )
        return x

    def _output_rows(self, x: np.ndarray, call: Call) -> np.ndarray:
        if not self.outputs_apart:
            return self._pooled(LOGITS, x, call)
        if self.info.multi_label:
            return no_and_yes(x)
        if x.ndim == 2:
            return x
        return pooling.to_rows(x, "positions", self.rule.counted(LOGITS, call.batch, x.shape[1]))

    def _layer_rows(self, name: str, x: np.ndarray, call: Call) -> np.ndarray:
        kept = self.rule.has_layers(call.examples)
        if kept.all():
            return self._pooled(name, x, call)
        places, texts = np.flatnonzero(kept), call.piece.part.content
        piece = call.piece.some(places, texts and rows_of(texts, places))
        return self._pooled(name, x[kept], Call(piece, rows_of(call.batch, places)))

    def _pooled(self, name: str, x: np.ndarray, call: Call) -> np.ndarray:
        pool = self.rule.pool
        if x.ndim == 2:  # one prediction for a whole example, of which only one row will count
            return np.repeat(x, call.piece.counts, axis=0) if pool in SEVERAL_ROWS else x
        if pool == "words":
            return np.concatenate(
                [
                    tokens
                    @ own[: tokens.shape[1]]
                    / tokens.sum(axis=1, keepdims=True, dtype=x.dtype)
                    for tokens, own in zip(self._word_tokens(call), x, strict=True)
                ]
            )
        counted = self.rule.counted(name, call.batch, pooling.by_position(x).shape[1])
        if counted is not None and pool != "positions" and not counted.any(axis=1).all():
            example = call.examples[counted.any(axis=1).argmin()]
            keep = (
                ", or pass drop_first=False" if self.rule.skipped(name) > self.rule.opening else ""
            )
            raise InputError(f"Example {example} has no position left to pool. Remove it{keep}.")
        rows = pooling.to_rows(x, pool, counted)
        unpadded = self.info.batching != "padded" and not self.info.needs_padding
        if pool == "flatten" and unpadded:  # as if padded with zeros
            rows = np.pad(rows, [(0, 0), (0, max(0, self.widths[name] - rows.shape[1]))])
        return rows

    def _word_tokens(self, call: Call) -> list[np.ndarray]:
        """For each text, which of its tokens make up each of its words."""
        assert self.model.text is not None
        return [self.words.members(self.model.text, text) for text in call.piece.part.content]

    # How many rows there will be

    def row_counts(self, part: Part, name: str, pool: str) -> np.ndarray:
        """For each example, in a component. It runs the model only if it must."""
        if name == LOGITS and self.info.multi_label and self.outputs_apart:
            return np.full(len(part.numbers), self.model.info.components[LOGITS].width)
        if pool == "words":
            return np.array([self.words.count(text) for text in part.content])
        if pool != "positions":
            return np.ones(len(part.numbers), np.int64)
        counts = []
        for number, (_, given) in enumerate(self.model.batches(part.content)):
            if (positions := self.model.positions_in(given, name)) is None:
                positions = pooling.by_position(self._ran_early(part)[number][name]).shape[1]
            own = self.rule.counted(name, given, positions)
            counts.append(np.full(size_of(given), positions) if own is None else own.sum(axis=1))
        return np.concatenate(counts)

    def _ran_early(self, part: Part) -> list[dict[str, np.ndarray]]:
        if part not in self._run_early:
            self._run_early.clear()
            piece = Piece(part, part.numbers)
            self._run_early[part] = [
                self._run(Call(piece.some(some, None), given), list(self.widths))
                for some, given in self.model.batches(part.content)
            ]
        return self._run_early[part]

    def targets(self, piece: Piece) -> Targets:
        """Of a model that `has_targets`."""
        model, parts = self.model, []
        prefix = model.text.prefix_tokens if model.text else 0
        for _, given in model.batches(piece.part.content):
            targets = model.encoder.targets(given)
            assert targets is not None
            every = np.ones(targets.shape, bool)
            real = model.encoder.mask(given, LOGITS)
            positions = (every if real is None else real).cumsum(axis=1) - 1 - prefix
            masked = self.masked(Call(piece, given)).batch
            asked = to_numpy(masked[ASKED], ASKED) if model.fills_in_masks else every
            counted = self.rule.counted(LOGITS, given, targets.shape[1])
            kept = every if counted is None else counted
            parts.append([x[kept] for x in (targets, positions, asked)])
        labels, positions, asked = map(np.concatenate, zip(*parts, strict=True))
        return Targets(labels, positions, asked if model.fills_in_masks else None)

    # Positions, before any pooling

    def look(
        self,
        batch: Batch,
        names: Collection[str],
        patch: Patch | None = None,
        *,
        every_position: bool = False,
    ) -> Mapping[str, Rows]:
        components, edits = [name for name in names if name in self.widths], self._edits(patch)
        parts: dict[str, list[Rows]] = {name: [] for name in names}
        for plain in self.calls(batch):
            call = self.masked(plain) if components else plain
            found = self._run(call, components, edits(call))
            if len(components) < len(names) and isinstance(self.backend, Attending):
                found |= self.backend.attention(self.model.for_backend(call.batch, call.examples))
            for name in names:
                if name not in found:
                    raise InputError(f"{self.model.name} gives {name} only for some batches.")
                if name == LOGITS:
                    parts[name].append(self._predictions(found[name], call))
                elif name in components:
                    parts[name].append(
                        self._unpooled(name, found[name], call, every=every_position)
                    )
                else:
                    kept = self.rule.kept(name, found[name][:, 0], call.batch)
                    parts[name].append(Rows(found[name].swapaxes(1, 2)[kept], *_places(kept, call)))
        return {name: _joined_rows(rows) for name, rows in parts.items()}

    def _unpooled(self, name: str, x: np.ndarray, call: Call, *, every: bool = False) -> Rows:
        kept = self.rule.kept(name, x, call.batch, every=every)
        return Rows(pooling.by_position(x)[kept], *_places(kept, call))

    def _index_of_rows(self, name: str, x: np.ndarray, call: Call, *, every: bool = False) -> Rows:
        """For each number of a component's rows, its index in the model's own array."""
        index = self.model.arranged(name, np.arange(x.size).reshape(x.shape), len(call.examples))
        if name == LOGITS and self.columns is not None:
            index = index[..., self.columns]
        return self._unpooled(name, index, call, every=every)

    def _predictions(self, logits: np.ndarray, call: Call) -> Rows:
        if self.info.multi_label:
            every = np.ones(logits.shape, bool)
            return Rows((logits > 0).ravel().astype(int), *_places(every, call))
        rows = self._unpooled(LOGITS, logits.argmax(axis=-1, keepdims=True), call)
        return rows._replace(values=rows.values[:, 0])

    def gradients(
        self, batch: Batch, layers: Collection[str], seed: int
    ) -> Mapping[str, np.ndarray | Undefined]:
        if not isinstance(self.backend, Differentiable):
            reason = f"{self.model.name} can only be called, so it gives no gradient"
            return dict.fromkeys(layers, Undefined(reason))
        parts: dict[str, list[np.ndarray]] = {layer: [] for layer in layers}
        found: dict[str, np.ndarray | Undefined] = {}
        for call in map(self.masked, self.calls(batch)):
            given = self.model.for_backend(call.batch, call.examples)
            at_outputs = partial(self._slope_at_outputs, call, seed)
            for layer, slope in self.backend.gradients(given, list(parts), at_outputs).items():
                if isinstance(slope, Undefined):
                    found[layer] = slope
                    del parts[layer]
                else:
                    parts[layer].append(self._slope_rows(layer, slope, call))
        return found | {layer: np.concatenate(own) for layer, own in parts.items()}

    def _slope_at_outputs(self, call: Call, seed: int, logits: np.ndarray) -> np.ndarray:
        if self.info.multi_label:
            chances = draws(*_places(np.ones(logits.shape, bool), call), seed)
            return slope_of_drawn(no_and_yes(logits), chances)[:, 1].reshape(logits.shape)
        index, examples, positions = self._index_of_rows(LOGITS, logits, call)
        slope = np.zeros(logits.size, logits.dtype)
        slope[index] = slope_of_drawn(logits.ravel()[index], draws(examples, positions, seed))
        return slope.reshape(logits.shape)

    def _slope_rows(self, name: str, own: np.ndarray, call: Call) -> np.ndarray:
        """To move a mean is to move each of its positions, so their slopes add."""
        slope = self.model.arranged(name, own, len(call.examples))
        rows = self._pooled(name, slope, call)
        if self.rule.pool == "words":
            rows *= np.concatenate([x.sum(axis=1) for x in self._word_tokens(call)])[:, None]
        if self.rule.pool == "mean":
            rows *= self.rule.kept(name, slope, call.batch).sum(axis=1, keepdims=True)
            if np.linalg.norm(rows) <= 1e-4 * np.linalg.norm(slope):
                rows[:] = 0  # those of keys cancel, and rounding must not pass for F
        return rows


def _places(kept: np.ndarray, call: Call) -> tuple[np.ndarray, np.ndarray]:
    """Each kept position's example, and its place in it, whichever side the padding is on."""
    return call.piece.part.numbers[np.nonzero(kept)[0]], (kept.cumsum(axis=1) - 1)[kept]


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _joined_rows(parts: Iterable[Rows]) -> Rows:
    values, examples, positions = zip(*parts, strict=True)
    return Rows(pooling.joined_with_zeros(values), *map(np.concatenate, (examples, positions)))
