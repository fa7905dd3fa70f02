"""A checkpoint as a subject, and sentences as its inputs.

A row is a position that predicts a token. Every family fills the same slots with the same
targets, so the rows of any two networks line up.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import Undefined
from twinlens.lab.models import passes
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.families import Model
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.dyck import text
from twinlens.lab.tasks.dyck.language import CLOSERS, Sentences, spans
from twinlens.lab.training.checkpoints import load_model
from twinlens.lab.training.packing import Packed, pack
from twinlens.lens.subjects import LOGITS, Batch, Inputs, Rows, Runnable, Sampler, Wanted, draws
from twinlens.support.randomness import stream

BATCH_ROWS = 4096
"""Fixed, whatever the memory, so that a study's tables do not depend on the machine."""
TILE_SLOTS = 512


def component_widths(plan: Blueprint) -> dict[str, int]:
    shapes = passes.shapes(plan)
    widths = {name: shape[1] for name, shape in shapes.items() if len(shape) == 2}
    return widths | {LOGITS: plan.bracket_types}


@dataclass(frozen=True)
class SentenceInputs:
    sentences: Sentences
    types: int
    row_length: int
    labelled: bool = True
    can_skip: bool = False

    @property
    def rows(self) -> int:
        return int(self.sentences.row_counts.sum())

    @property
    def groups(self) -> int:
        return len(self.sentences)

    @property
    def longest(self) -> int:
        return int(self.sentences.row_counts.max())

    def describe(self, example: int) -> str:
        return next(text.to_lines(self.sentences[example : example + 1]))

    def pieces(self) -> Iterator[tuple[int, Sentences, Packed]]:
        """Runs of whole sentences, each with the number of its first, and packed."""
        batch_of = (self.sentences.starts + np.arange(self.groups)) // BATCH_ROWS
        firsts = np.unique(batch_of, return_index=True)[1].tolist()
        shape = (max(1, TILE_SLOTS // self.row_length), self.row_length)
        for first, last in zip(firsts, [*firsts[1:], None], strict=True):
            piece = self.sentences[first:last]
            yield first, piece, pack(piece, self.types, [shape])

    def batches(self, rows: int = BATCH_ROWS, wanted: Wanted | None = None) -> Iterator[Batch]:
        for first, piece, packed in self.pieces():
            numbers = first + np.repeat(np.arange(len(piece)), piece.row_counts)
            yield Batch(
                packed,
                ids=self.sentences.starts[first] + first + np.arange(len(packed.slots)),
                groups=numbers,
                examples=numbers,
                positions=spans(np.zeros_like(piece.starts), piece.row_counts),
                labels=piece.by_row(piece.types, at_end=0),
                scored=piece.by_row(~piece.opens, at_end=False),
            )


@dataclass(frozen=True)
class Network(Runnable):
    """One of a study's models, at one step. `model` is the Equinox module."""

    name: str
    step: int
    plan: Blueprint = field(repr=False)
    model: Model = field(repr=False)
    folder: RunFolder | None = field(default=None, repr=False)
    layers: tuple[str, ...] | None = field(default=None, repr=False)
    """The activations that it shows, if not all."""

    @staticmethod
    def load(folder: RunFolder, member: Member, step: int) -> "Network":
        model = load_model(folder.checkpoint(member, step), member.plan)
        return Network(member.name, step, member.plan, model, folder)

    @property
    def widths(self) -> dict[str, int]:
        widths = component_widths(self.plan)
        return {name: widths[name] for name in (*self.layers, LOGITS)} if self.layers else widths

    @property
    def classes(self) -> list[str]:
        return text.WORDS[CLOSERS][: self.plan.bracket_types]

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        return self.activations(batch.content, components)

    def activations(self, packed: Packed, names: Collection[str]) -> dict[str, np.ndarray]:
        """Each as rows × features. `logits` are the scores of the k closers, and `passes.SCORES`
        those of the whole vocabulary."""
        recorded = [passes.SCORES if name == LOGITS else name for name in names]
        found = _gather(
            packed, (passes.record(self._parts, tile) for tile in packed.tiles), recorded
        )
        return {n: found[passes.SCORES][:, CLOSERS] if n == LOGITS else found[n] for n in names}

    def attention(self, packed: Packed, longest: int) -> dict[str, np.ndarray]:
        """Each layer's weights as rows × heads × positions of the row's own sentence."""
        length = packed.shapes[0][1]
        firsts = packed.slots % length - np.asarray(packed.columns.positions)[packed.slots]
        tiles = (passes.record(self._parts, tile, attention=True) for tile in packed.tiles)
        found = _gather(packed, tiles, self.attention_layers)
        for name, weights in found.items():
            padded = np.pad(weights, [(0, 0), (0, 0), (0, longest)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, longest, axis=2)
            found[name] = windows[np.arange(len(firsts)), :, firsts]
        return found

    @cached_property
    def _parts(self) -> passes.Parts:
        return passes.Parts.of(self.model)

    @property
    def attention_layers(self) -> list[str]:
        return [name for name in passes.shapes(self.plan) if passes.is_attention(name)]

    @property
    def totals(self) -> list[str]:
        own = [name for name in component_widths(self.plan) if not name.startswith("encoder.")]
        return [name for name in own if name.endswith(("embedding", "residual", "hidden", "final"))]

    def look(self, batch: Batch, names: Collection[str]) -> dict[str, Rows]:
        assert batch.examples is not None
        assert batch.positions is not None
        found: dict[str, np.ndarray] = {}
        if layers := [name for name in names if not passes.is_attention(name)]:
            found |= self.activations(batch.content, layers)
        if len(layers) < len(names):
            found |= self.attention(batch.content, int(batch.positions.max()) + 1)
        rows = {name: Rows(found[name], batch.examples, batch.positions) for name in names}
        if LOGITS in rows:
            columns = (found[LOGITS].argmax(axis=1), batch.examples, batch.positions)
            rows[LOGITS] = Rows(*(column[batch.scored] for column in columns))
        return rows

    def patched(self, batch: Batch, layer: str, values: np.ndarray) -> np.ndarray:
        packed, which = batch.content, list(passes.shapes(self.plan)).index(layer)
        tiles = zip(packed.tiles, _scatter(packed, values), strict=True)
        scores = ({LOGITS: passes.patch(self._parts, tile, which, part)} for tile, part in tiles)
        return np.asarray(
            _gather(packed, scores, [LOGITS])[LOGITS][batch.scored, CLOSERS].argmax(1)
        )

    def gradients(self, batch: Batch, layers: Collection[str], seed: int) -> dict[str, np.ndarray]:
        """Tokens are drawn from the whole vocabulary, wherever the family learns to predict."""
        assert batch.examples is not None
        assert batch.positions is not None
        packed = batch.content
        asked: Any = batch.scored if self.plan.family == "encoder" else np.ones(len(batch.ids))
        chances = np.column_stack([draws(batch.examples, batch.positions, seed), asked])
        tiles = zip(packed.tiles, _scatter(packed, chances), strict=True)
        slopes = (passes.slopes(self._parts, tile, *part.T) for tile, part in tiles)
        return _gather(packed, slopes, layers)


def _gather(
    packed: Packed, tiles: Iterable[Mapping[str, Any]], names: Collection[str]
) -> dict[str, np.ndarray]:
    """From each tile's slots to the batch's rows."""
    tiles = list(tiles)
    return {name: np.concatenate([tile[name] for tile in tiles])[packed.slots] for name in names}


def _scatter(packed: Packed, rows: np.ndarray) -> np.ndarray:
    """The other way, with zeros for padding."""
    slots = np.zeros((len(packed.columns.inputs), rows.shape[1]), np.float32)
    slots[packed.slots] = rows
    return slots.reshape(len(packed.shapes), -1, rows.shape[1])


def as_inputs(network: Network, sentences: Sentences) -> SentenceInputs:
    return SentenceInputs(sentences, network.plan.bracket_types, network.plan.max_length)


def sampler(inputs: SentenceInputs, fit: SentenceInputs | None, seed: int) -> Sampler:
    """Without sentences to `fit` on, some of the inputs are set aside for that."""

    def some(source: SentenceInputs, start: int, stop: int) -> SentenceInputs:
        order = stream("examples", seed).permutation(source.groups)
        return replace(source, sentences=source.sentences[np.sort(order[start:stop])])

    def sample(count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        if not fitting or fit:
            return some(inputs, 0, count), some(fit, 0, 2 * count) if fitting and fit else None
        if not (scored := min(count, inputs.groups // 2)):
            raise Undefined("there is no other sentence to fit the map on")
        return some(inputs, 0, scored), some(inputs, scored, scored + 2 * count)

    return sample
