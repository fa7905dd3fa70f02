"""A checkpoint as a backend, and sentences as its inputs.

A row is a position that predicts a token. Every family fills the same slots with the same
targets, so the rows of any two networks line up.
"""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from twinlens.errors import Undefined
from twinlens.lab.models import passes
from twinlens.lab.models.blueprint import Blueprint
from twinlens.lab.models.custom import Adapted
from twinlens.lab.models.families import Model
from twinlens.lab.models.tap import is_attention
from twinlens.lab.study.config import Member
from twinlens.lab.study.folder import RunFolder
from twinlens.lab.tasks.base import StudyTask
from twinlens.lab.tasks.examples import Examples, spans
from twinlens.lab.training.batches import trained_rows
from twinlens.lab.training.checkpoints import load_model
from twinlens.lab.training.packing import Packed, pack
from twinlens.lens.backends.base import Component, Edit, ModelBatch, ModelInfo
from twinlens.lens.components import LOGITS
from twinlens.lens.row_index import Batch, Inputs, RowIndex, draws, identities_of
from twinlens.lens.subjects import Sampler
from twinlens.support.randomness import stream

BATCH_ROWS = 4096
"""Fixed, whatever the memory, so that a study's tables do not depend on the machine."""
TILE_SLOTS = 512
_BOTTLENECKS = ("embedding", "residual", "hidden", "final")


def layer_widths(plan: Blueprint) -> dict[str, int]:
    return {name: shape[1] for name, shape in passes.shapes(plan).items() if len(shape) == 2}


@dataclass(frozen=True)
class SentenceInputs(Inputs):
    sentences: Examples
    task: StudyTask
    row_length: int
    share_rows: bool = True
    """Otherwise each tile is one row, and holds one sentence."""
    origins: np.ndarray | None = None

    @property
    def labelled(self) -> bool:
        return True

    @property
    def as_given(self) -> bool:
        return True

    @cached_property
    def identities(self) -> np.ndarray:
        return identities_of(tokens.tobytes() for tokens in self.sentences)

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
        return next(self.task.lines(self.sentences[example : example + 1]))

    def pieces(self, rows: int = BATCH_ROWS) -> Iterator[tuple[int, Examples, Packed]]:
        """Runs of whole sentences, each with the number of its first, and packed."""
        firsts = np.unique(self.sentences.starts // rows, return_index=True)[1].tolist()
        shape = (max(1, TILE_SLOTS // self.row_length), self.row_length)
        if not self.share_rows:  # a few lengths, since each costs a compilation
            shape = (1, min(self.row_length, max(8, 1 << (self.longest - 1).bit_length())))
        for first, last in zip(firsts, [*firsts[1:], None], strict=True):
            piece = self.sentences[first:last]
            yield first, piece, pack(piece, [shape], share_rows=self.share_rows)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        for first, piece, packed in self.pieces():
            yield Batch(**vars(self._rows_of(piece, first)), content=packed)

    @cached_property
    def index(self) -> RowIndex:
        return self._rows_of(self.sentences, 0)

    def holding(self, ids: np.ndarray) -> Iterator[Batch]:
        numbers = np.unique(self.index.groups[ids])
        own = spans(self.sentences.starts[numbers], self.sentences.row_counts[numbers])
        for batch in replace(self, sentences=self.sentences[numbers]).batches():
            yield Batch(**vars(self.index[own[batch.ids]]), content=batch.content)

    def _rows_of(self, piece: Examples, first: int) -> RowIndex:
        numbers = first + np.repeat(np.arange(len(piece)), piece.row_counts)
        return RowIndex(
            ids=self.sentences.starts[first] + np.arange(len(numbers)),
            groups=numbers,
            examples=numbers,
            positions=spans(np.zeros_like(piece.starts), piece.row_counts),
            labels=self.task.labels(piece),
            scored=piece.scored,
        )


@dataclass(frozen=True)
class Network:
    """One of a study's models, at one step."""

    name: str
    step: int
    plan: Blueprint = field(repr=False)
    module: Model = field(repr=False)
    task: StudyTask = field(repr=False)
    folder: RunFolder | None = field(default=None, repr=False)
    layers: tuple[str, ...] | None = field(default=None, repr=False)
    """The activations that it shows, if not all."""

    @staticmethod
    def load(folder: RunFolder, member: Member, step: int) -> "Network":
        module = load_model(folder.checkpoint(member, step), member.plan)
        return Network(member.name, step, member.plan, module, folder.config.task, folder)

    @property
    def model(self) -> Any:
        """The Equinox module. A user's own is as they wrote it."""
        return self.module.network if isinstance(self.module, Adapted) else self.module

    @cached_property
    def info(self) -> ModelInfo:
        outline, every = self.task.outline, layer_widths(self.plan)
        widths = {name: every[name] for name in self.layers or every if name != LOGITS}
        widths[LOGITS] = len(outline.answers)
        decoder = [name for name in every if not name.startswith("encoder.")]
        return ModelInfo(
            components={name: Component(width) for name, width in widths.items()},
            bottleneck_layers=[name for name in decoder if name.endswith(_BOTTLENECKS)],
            attention_layers=[name for name in passes.shapes(self.plan) if is_attention(name)],
            classes=[outline.vocabulary[token] for token in outline.answers],
        )

    def of_answers(self, scores: np.ndarray) -> np.ndarray:
        """From scores of the whole vocabulary to those of the task's answers."""
        return scores.take(self.task.outline.answers, axis=1)

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        """Its `inputs` are a `Batch` of `SentenceInputs`."""
        names = self.info.components if record is None else record
        packed = batch.inputs.content
        replaced = self._replacements(packed, edit or {})
        found: dict[str, np.ndarray] = {}
        if layers := [name for name in names if not is_attention(name)]:
            found |= self.activations(packed, layers, replaced)
        if len(layers) < len(names):
            found |= self.attention(packed, int(batch.inputs.positions.max()) + 1, replaced)
        return found

    def _replacements(self, packed: Packed, edit: Edit) -> dict[str, np.ndarray]:
        """A compiled program cannot call a function, so a pass first finds what it is given."""
        found: dict[str, np.ndarray] = {}
        for name in sorted(edit, key=list(passes.shapes(self.plan)).index):
            change = edit[name]
            own = partial(self.activations, packed, [name], found)
            found[name] = change(own()[name]) if callable(change) else change
        return found

    def activations(
        self,
        packed: Packed,
        names: Collection[str],
        replaced: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """Each as rows × features. `logits` are the scores of the answers, and `passes.SCORES`
        those of the whole vocabulary."""
        recorded = [passes.SCORES if name == LOGITS else name for name in names]
        tiles = (passes.record(self._parts, tile) for tile in packed.tiles)
        if replaced:
            tiles = self._patched(
                packed, replaced, "scores" if recorded == [passes.SCORES] else "layers"
            )
        found = _gather(packed, tiles, recorded)
        return {
            n: self.of_answers(found[passes.SCORES]) if n == LOGITS else found[n] for n in names
        }

    def _patched(
        self, packed: Packed, replaced: Mapping[str, np.ndarray], keep: passes.Keep
    ) -> Generator[Any, None, None]:
        shapes = passes.shapes(self.plan)
        for name, rows in replaced.items():
            width = shapes[name][1]
            if rows.shape not in ((len(packed.slots), width), (width,)):
                raise Undefined(f"the models hold {name} in different shapes")
        by_tile = {list(shapes).index(name): _scatter(packed, x) for name, x in replaced.items()}
        for number, tile in enumerate(packed.tiles):
            patches = [(which, values[number]) for which, values in by_tile.items()]
            yield passes.patch(self._parts, tile, patches, keep=keep)

    def attention(
        self, packed: Packed, longest: int, replaced: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """Each layer's weights as rows × heads × positions of the row's own sentence."""
        length = packed.shapes[0][1]
        firsts = packed.slots % length - np.asarray(packed.columns.positions)[packed.slots]
        tiles = (passes.record(self._parts, tile, attention=True) for tile in packed.tiles)
        if replaced:
            tiles = self._patched(packed, replaced, "attention")
        found = _gather(packed, tiles, self.info.attention_layers)
        for name, weights in found.items():
            padded = np.pad(weights, [(0, 0), (0, 0), (0, longest)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, longest, axis=2)
            found[name] = windows[np.arange(len(firsts)), :, firsts]
        return found

    @cached_property
    def _parts(self) -> passes.Parts:
        return passes.Parts.of(self.module)

    def gradients_of_draws(
        self, given: ModelBatch, layers: Collection[str]
    ) -> dict[str, np.ndarray]:
        """Tokens are drawn from the whole vocabulary, wherever the family learns to predict."""
        batch, packed = given.inputs, given.inputs.content
        asked = trained_rows(batch.scored, self.plan, self.task.outline.trains_on_all)
        chances = np.column_stack([draws(batch.examples, batch.positions, given.seed), asked])
        tiles = zip(packed.tiles, _scatter(packed, chances), strict=True)
        slopes = (passes.slopes(self._parts, tile, *part.T) for tile, part in tiles)
        return _gather(packed, slopes, layers)


def _gather(
    packed: Packed, tiles: Iterable[Mapping[str, Any]], names: Collection[str]
) -> dict[str, np.ndarray]:
    """From each tile's slots to the batch's rows."""
    tiles = [{name: tile[name] for name in names} for tile in tiles]
    return {name: np.concatenate([tile[name] for tile in tiles])[packed.slots] for name in names}


def _scatter(packed: Packed, rows: np.ndarray) -> np.ndarray:
    """The other way, with zeros for padding. A single vector goes to every row."""
    slots = np.zeros((len(packed.columns.inputs), rows.shape[-1]), np.float32)
    slots[packed.slots] = rows
    return slots.reshape(len(packed.shapes), -1, rows.shape[-1])


def as_inputs(networks: Sequence[Network], sentences: Examples) -> SentenceInputs:
    """Laid out so that every one of these networks can read them."""
    first = networks[0]
    length = max(
        first.plan.max_length, int(sentences.row_counts.max()) + first.task.spare_positions
    )
    share_rows = all(network.plan.shares_rows for network in networks)
    if not share_rows:
        length = min(each.plan.max_length for each in networks if not each.plan.shares_rows)
    return SentenceInputs(sentences, first.task, length, share_rows)


def sampler(inputs: SentenceInputs, fit: SentenceInputs | None, seed: int) -> Sampler:
    """Without sentences to `fit` on, some of the inputs are set aside for that."""

    def some(source: SentenceInputs, start: int, stop: int) -> SentenceInputs:
        order = stream("examples", seed).permutation(source.groups)
        chosen = np.sort(order[start:stop])
        return replace(source, sentences=source.sentences[chosen], origins=chosen)

    def sample(count: int, fitting: bool) -> tuple[Inputs, Inputs | None]:
        if not fitting or fit:
            return some(inputs, 0, count), some(fit, 0, 2 * count) if fitting and fit else None
        if not (scored := min(count, inputs.groups // 2)):
            raise Undefined("there is no other sentence to fit the map on")
        return some(inputs, 0, scored), some(inputs, scored, scored + 2 * count)

    return sample
