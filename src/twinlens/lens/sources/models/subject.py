"""A model as a subject. It turns a batch of examples into rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from twinlens.errors import InputError, counted
from twinlens.lens.notes import Notes
from twinlens.lens.sources import pooling
from twinlens.lens.sources.classes import ClassNumbers
from twinlens.lens.sources.models.batches import ASKED, SCORED, field_of, size_of
from twinlens.lens.sources.models.deferred import HEAD_INPUT, DeferredScores
from twinlens.lens.sources.models.examples import Part
from twinlens.lens.sources.models.probe import Found, Probe
from twinlens.lens.sources.models.words import Words
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.subjects import LOGITS, Batch, Outputs, Subject

SEVERAL_ROWS = ("positions", "words")
_SAID = {
    "positions": "a row for each position",
    "words": "a row for each word",
    "flatten": "each example flattened",
}


@dataclass(frozen=True)
class Piece:
    """A part of the examples, and how many rows each gives."""

    part: Part
    counts: np.ndarray
    output_counts: np.ndarray | None = None
    """If the outputs have other rows than the layers."""

    @property
    def counts_of_outputs(self) -> np.ndarray:
        return self.counts if self.output_counts is None else self.output_counts

    def some(self, places: np.ndarray | slice, content: Any) -> "Piece":
        of_outputs = None if self.output_counts is None else self.output_counts[places]
        return Piece(Part(content, self.part.numbers[places]), self.counts[places], of_outputs)


class Tokens(NamedTuple):
    """What is known of each of a language model's outputs."""

    labels: np.ndarray
    positions: np.ndarray
    asked: np.ndarray | None
    """Which are about masked tokens."""


@dataclass(frozen=True, eq=False)
class ModelSubject(Subject):
    probe: Probe
    pool: str
    drop_first: bool
    numbers: ClassNumbers
    words: Words
    output_fault: str = ""
    position_fault: str = ""
    outputs_by_position: bool = False
    """The layers are pooled, but each position's prediction is a row."""
    opening: int = 0
    """How many tokens of each text are read but not scored."""
    first_scored: int | None = None
    """If those have rows all the same, the position of the first row after them."""
    first_dominates: bool = False
    """In some subject, so that it is left out of means and of flattened examples."""
    _counted: dict[Part, list[Found]] = field(default_factory=dict)
    """What the latest part gave, if it had to be run for its rows to be counted."""

    @cached_property
    def widths(self) -> dict[str, int]:
        widths = {
            name: int(np.prod(shape[1:]))
            if self.pool == "flatten" and name != LOGITS
            else shape[-1 if len(shape) <= 3 else 1]
            for name, shape in self.probe.shapes.items()
        }
        return widths | {LOGITS: 2} if self._row_for_each_label else widths

    @property
    def _row_for_each_label(self) -> bool:
        return self.probe.multi_label and self.outputs_by_position

    @property
    def classes(self) -> Sequence[str] | None:
        if self._row_for_each_label:
            return ["no", "yes"]
        return self.numbers.names if self.outputs == "classes" else self.probe.classes

    @property
    def declares_classes(self) -> bool:  # type: ignore[override]
        return self.probe.declares_classes

    @property
    def outputs(self) -> Outputs:  # type: ignore[override]
        return self.probe.outputs

    @property
    def predicts_tokens(self) -> bool:  # type: ignore[override]
        return bool(self.probe.predicts)

    @property
    def lacks_start_token(self) -> bool:  # type: ignore[override]
        return self.probe.lacks_start_token

    @property
    def token_limit(self) -> int | None:  # type: ignore[override]
        return self.probe.token_limit

    @property
    def weight_bytes(self) -> int:
        return self.probe.weight_bytes

    @property
    def notes(self) -> Notes:
        name, own = self.probe.model.name, self.probe.notes
        said = []
        if any(map(self.probe.positions, self.widths)):
            said.append(_SAID.get(self.pool, f"pool={self.pool!r}"))
        if self.drop_first:
            said.append(f"without first {'words' if self.pool == 'words' else 'positions'}")
        if prefix := self.probe.model.source.prefix:
            said.append(f"after the prefix {prefix!r}")
        if self.opening and any(map(self.skipped, filter(self.probe.positions, self.widths))):
            said.append(
                f"the first {counted(self.opening, 'token')} of each text read but not scored"
            )
        elif self.first_scored is not None:
            said.append(f"scored from position {self.first_scored}, after the texts' opening")
        elif not self.drop_first and any(map(self.skipped, self.widths)):
            said.append(
                "pooled without the first position, which dominates (drop_first=False keeps it)"
            )
        if field_of(self.probe.batch, SCORED) is not None:
            whose = "the assistant's turns" if self.probe.on_texts else "the tokens with labels"
            said.append(f"scored where it predicts {whose}")
        if self._row_for_each_label:
            said.append("a prediction of yes or no for each label")
        if self.probe.masks and not self.output_fault:
            said.append("predictions at masked tokens")
        return Notes([*said, *own.said], own.left_out, own.warnings + self.numbers.warnings(name))

    @property
    def releasable(self) -> bool:
        return isinstance(self.probe.model.source.value, str)

    def release(self) -> None:
        self.probe.model.release()

    def pieces(self, batch: Batch, *, masked: bool = False) -> Iterator[tuple[Piece, Any]]:
        """Each with what the model is given for it."""
        for piece in batch.content:
            for some, given in self.probe.batches(piece.part):
                texts = piece.part.content[some] if self.probe.on_texts else None
                yield piece.some(some, texts), self._masked(given) if masked else given

    def _masked(self, given: Any) -> Any:
        probe = self.probe
        return probe.model.masked(given, self.skipped(LOGITS), probe.seed) if probe.masks else given

    def tokens(self, piece: Piece) -> Tokens:
        """Of a language model whose probe `has_targets`."""
        model, parts = self.probe.model, []
        for _, given in self.probe.batches(piece.part):
            targets = cast(np.ndarray, model.targets(given))
            every = np.ones(targets.shape, bool)
            own, real = model.mask(given, LOGITS), self.real(LOGITS, given, targets.shape[1])
            positions = (every if own is None else own).cumsum(axis=1) - 1 - model.prefix_tokens
            asked = to_numpy(self._masked(given)[ASKED], ASKED) if self.probe.masks else every
            parts.append([x[every if real is None else real] for x in (targets, positions, asked)])
        labels, positions, asked = map(np.concatenate, zip(*parts, strict=True))
        return Tokens(labels, positions, asked if self.probe.masks else None)

    def answer(self, prediction: int) -> str:
        is_token = prediction < (self.probe.vocabulary or 0)
        return self.probe.model.decoded(prediction) if is_token else super().answer(prediction)

    def context(self, example: str, position: int) -> str:
        known = self.probe.on_texts and self.probe.has_targets
        return self.probe.model.context(example, position) if known else ""

    def skipped(self, name: str) -> int:
        """How many of each example's first positions do not count in a component."""
        layer = name != LOGITS and name in self.probe.shapes
        if layer and self.pool in ("first", "last"):
            return int(self.drop_first)
        averaged = layer and self.pool in ("mean", "flatten") and len(self.probe.shapes[name]) == 3
        return max(self.opening, int(self.drop_first or (averaged and self.first_dominates)))

    def real(self, name: str, given: Any, positions: int) -> np.ndarray | None:
        """The positions that count."""
        mask = self.probe.real(given, name, positions)
        if skipped := self.skipped(name):
            mask = np.ones((size_of(given), positions), bool) if mask is None else mask
            mask = mask & (mask.cumsum(axis=1) > skipped)
        if (scored := field_of(given, SCORED)) is not None:
            scored = np.pad(to_numpy(scored, SCORED), [(0, 0), (positions - scored.shape[1], 0)])
            return np.asarray(scored if mask is None else mask & scored)
        return mask

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        deferred = LOGITS in components and self.probe.defers(len(batch.of_outputs))
        asked = [HEAD_INPUT if name == LOGITS and deferred else name for name in components]
        on_masked = [name for name in asked if self.probe.masks and name in (LOGITS, HEAD_INPUT)]
        as_given = [name for name in asked if name not in on_masked]
        early = self._counted.pop(batch.content[0].part, []) if len(batch.content) == 1 else []
        parts: dict[str, list[np.ndarray]] = {name: [] for name in asked}
        for number, (piece, given) in enumerate(self.pieces(batch)):
            found = early[number] if early and not deferred else self.probe.run(given, as_given)
            found |= self.probe.run(self._masked(given), on_masked) if on_masked else {}
            for name in asked:
                parts[name].append(self._checked_rows(name, found[name], given, piece))
        rows = {
            name: np.concatenate(own) if len(own) > 1 else own[0] for name, own in parts.items()
        }
        if deferred:
            scores = DeferredScores(rows.pop(HEAD_INPUT), self.probe.head, self.widths[LOGITS])
            rows[LOGITS] = cast(np.ndarray, scores)
        return rows

    def _checked_rows(self, name: str, x: np.ndarray, given: Any, piece: Piece) -> np.ndarray:
        is_output = name in (LOGITS, HEAD_INPUT)
        x = self._rows(name, x, given, piece)
        if is_output and self.outputs == "classes":
            x = self.numbers.of(x[:, 0], self.probe.model.name)[:, None]
        count = int((piece.counts_of_outputs if is_output else piece.counts).sum())
        if x.shape != (due := (count, self.widths.get(name, x.shape[1]))):
            raise InputError(
                f"{self.probe.model.name}/{name} gave {x.shape} rows × features where {due} were "
                "due: it changes from batch to batch, or the subjects' masks differ. Leave that "
                "layer out, or pool it."
            )
        return x

    def _rows(self, name: str, x: np.ndarray, given: Any, piece: Piece) -> np.ndarray:
        name = LOGITS if name == HEAD_INPUT else name
        if name == LOGITS and self._row_for_each_label:
            return no_and_yes(x)
        if name == LOGITS and self.outputs_by_position:
            return pooling.to_rows(x, "positions", self.real(name, given, x.shape[1]))
        if x.ndim == 2:  # one prediction for a whole example, of which only one row will count
            return np.repeat(x, piece.counts, axis=0) if self.pool in SEVERAL_ROWS else x
        if self.pool == "words":
            return np.concatenate(
                [
                    m @ own[: m.shape[1]] / m.sum(axis=1, keepdims=True, dtype=x.dtype)
                    for m, own in zip(self.members(piece), x, strict=True)
                ]
            )
        real = self.real(name, given, pooling.by_position(x).shape[1])
        if real is not None and self.pool != "positions" and not real.any(axis=1).all():
            example = piece.part.numbers[real.any(axis=1).argmin()]
            keep = ", or pass drop_first=False" if self.skipped(name) > self.opening else ""
            raise InputError(f"Example {example} has no position left to pool. Remove it{keep}.")
        rows = pooling.to_rows(x, self.pool, real)
        if self.pool == "flatten" and self.probe.by_length:  # as if padded with zeros
            rows = np.pad(rows, [(0, 0), (0, max(0, self.widths[name] - rows.shape[1]))])
        return rows

    def members(self, piece: Piece) -> list[np.ndarray]:
        """For each text, which of its tokens make up each of its words."""
        return [self.words.members(self.probe.model, text) for text in piece.part.content]

    def counted(self, part: Part, name: str, pool: str) -> np.ndarray:
        """How many rows each example gives in a component. It runs the model only if it must."""
        if pool == "words":
            return np.array([self.words.count(text) for text in part.content])
        if pool != "positions":
            return np.ones(len(part.numbers), np.int64)
        if name == LOGITS and self._row_for_each_label:
            return np.full(len(part.numbers), self.probe.class_count)
        counts = []
        for number, (_, given) in enumerate(self.probe.batches(part)):
            mask = self.probe.model.mask(given, name)
            if mask is not None and self.probe.follows_mask(name):
                positions = mask.shape[1]
            elif (known := self.probe.positions_in(given, name)) is not None:
                positions = known
            else:
                positions = pooling.by_position(self._run_early(part)[number][name]).shape[1]
            real = self.real(name, given, positions)
            counts.append(np.full(size_of(given), positions) if real is None else real.sum(axis=1))
        return np.concatenate(counts)

    def _run_early(self, part: Part) -> list[Found]:
        if part not in self._counted:
            self._counted.clear()
            batches = self.probe.batches(part)
            self._counted[part] = [self.probe.run(given, self.widths) for _, given in batches]
        return self._counted[part]


def no_and_yes(scores: np.ndarray) -> np.ndarray:
    """A row for each label of each example. Its softmax is the sigmoid of the label's score."""
    return np.column_stack([np.zeros_like(scores.ravel()), scores.ravel()])
