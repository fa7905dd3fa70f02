"""A checkpoint as a subject, and sentences as its inputs.

A row is a position that predicts a token. Every family fills the same slots with the same
targets, so the rows of any two networks line up.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from twinlens.dyck import text
from twinlens.dyck.language import CLOSERS, MAX_LENGTH, Sentences, spans
from twinlens.dyck.splits import SPLITS
from twinlens.errors import InputError
from twinlens.models.blueprint import RECURRENT, Blueprint
from twinlens.models.families import Model, skeleton
from twinlens.models.tap import Recorder
from twinlens.models.tile import Tile
from twinlens.study.config import Member
from twinlens.study.folder import RunFolder
from twinlens.subjects import LOGITS, Batch, Subject, Wanted
from twinlens.training.checkpoints import load_model
from twinlens.training.packing import Packed, pack

BATCH_ROWS = 4096
"""Fixed, whatever the memory, so that a study's tables do not depend on the machine."""
TILE_SLOTS = 512


def is_attention(name: str) -> bool:
    return name.endswith("attention")


def _record(model: Model, tile: Tile, attention: bool) -> list[tuple[str, Array]]:
    recorded = Recorder()
    with jax.default_matmul_precision("highest"):  # or a GPU would round products to TF32
        recorded[LOGITS] = model(tile, recorded)[:, CLOSERS]
    return [(name, x) for name, x in recorded.items() if is_attention(name) == attention]


@cache
def component_widths(plan: Blueprint) -> dict[str, int]:
    widths = {}

    def note(model: Model, tile: Tile) -> None:
        widths.update({name: x.shape[1] for name, x in _record(model, tile, attention=False)})

    jax.eval_shape(note, skeleton(plan), Tile(*np.zeros((5, 1, 2), np.int32)))
    return widths


@jax.jit(static_argnames=("structure", "attention"))
def _run(weights: list[Array], tile: Tile, structure: Any, attention: bool) -> dict[str, Array]:
    return dict(_record(jax.tree.unflatten(structure, weights), tile, attention))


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
                positions=spans(0 * piece.starts, piece.row_counts),
                labels=piece.by_row(piece.types, at_end=0),
                scored=piece.by_row(~piece.opens, at_end=False),
            )


@dataclass(frozen=True)
class Network(Subject):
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
        """Each as rows × features. `logits` are the scores of the k closers."""
        tiles = list(self._outputs(packed, attention=False))
        return {name: np.concatenate([t[name] for t in tiles])[packed.slots] for name in names}

    def attention(self, packed: Packed, longest: int) -> dict[str, np.ndarray]:
        """Each layer's weights as rows × heads × positions of the row's own sentence."""
        length = packed.tiles[0].inputs.shape[1]
        positions = np.concatenate([tile.positions.ravel() for tile in packed.tiles])
        firsts = packed.slots % length - positions[packed.slots]
        columns = firsts[:, None, None] + np.arange(longest)
        tiles, found = list(self._outputs(packed, attention=True)), {}
        for name in tiles[0]:
            weights = np.concatenate([tile[name] for tile in tiles]).swapaxes(1, 2)
            by_row = weights.reshape(-1, *weights.shape[2:])[packed.slots]
            found[name] = np.take_along_axis(by_row, columns % length, axis=2) * (columns < length)
        return found

    def _outputs(self, packed: Packed, attention: bool) -> Iterator[dict[str, Array]]:
        weights, structure = jax.tree.flatten(self.model)
        return (_run(weights, tile, structure, attention) for tile in packed.tiles)


def inputs_for(networks: Collection[Network], source: Any) -> SentenceInputs:
    """Strings, a file, or the name of one of the first network's splits, checked against all."""
    folder = next(iter(networks)).folder
    if folder and isinstance(source, str) and source in SPLITS:
        sentences = folder.read_split(source)
    elif isinstance(source, PathLike) or (
        isinstance(source, str) and not source.lstrip().startswith("(")
    ):
        sentences = text.read(Path(source))
    else:
        lines = source.splitlines() if isinstance(source, str) else source
        lines = list(lines) if isinstance(lines, Iterable) else [lines]
        if not all(isinstance(line, str) for line in lines):
            raise InputError("Give inputs: a split such as unseen_depth, a file, or ['(a a) END'].")
        sentences = text.parse(lines, source="The list of sentences")

    types, longest = int(sentences.types.max()) + 1, int(sentences.lengths.max()) + 2
    for network in networks:
        plan = network.plan
        if types > plan.bracket_types:
            raise InputError(
                f"The sentences use the bracket {text.TYPE_NAMES[types - 1]!r}, but {network.name} "
                f"knows only a to {text.TYPE_NAMES[plan.bracket_types - 1]}. Use those."
            )
        learned = plan.positions == "learned" and plan.family not in RECURRENT
        if longest > (limit := plan.max_length if learned else MAX_LENGTH):
            raise InputError(
                f"Sentence {sentences.lengths.argmax() + 1} has {longest} tokens with its start "
                f"and end, but {network.name} has positions for {limit}. Leave it out."
            )
    plans = [network.plan for network in networks]
    if len({plan.bracket_types for plan in plans}) > 1:
        raise InputError("These models know different brackets. Capture each, and compare those.")
    return SentenceInputs(sentences, plans[0].bracket_types, max(longest, plans[0].max_length))
