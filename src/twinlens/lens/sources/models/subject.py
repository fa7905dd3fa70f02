"""A model as a subject. It is run as the comparison goes, so its activations are never all kept."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.sources import pooling
from twinlens.lens.sources.classes import ClassNumbers
from twinlens.lens.sources.models.batches import columns_of, is_raw, size_of
from twinlens.lens.sources.models.examples import Part
from twinlens.lens.sources.models.probe import Probe
from twinlens.lens.sources.models.words import Words
from twinlens.lens.subjects import LOGITS, Batch, Outputs, Side, Subject

_SEVERAL_ROWS = ("positions", "words")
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


@dataclass(frozen=True, eq=False)
class ModelSubject(Subject):
    probe: Probe
    pool: str
    drop_first: bool
    numbers: ClassNumbers
    words: Words
    output_fault: str = ""
    position_fault: str = ""
    _firsts: dict[str, pooling.FirstPosition] = field(
        default_factory=lambda: defaultdict(pooling.FirstPosition)
    )
    _positions: dict[tuple[Any, ...], int] = field(default_factory=dict)

    @cached_property
    def widths(self) -> dict[str, int]:
        return {
            name: int(np.prod(shape[1:]))
            if self.pool == "flatten" and name != LOGITS
            else shape[-1 if len(shape) <= 3 else 1]
            for name, shape in self.probe.shapes.items()
        }

    @property
    def classes(self) -> Sequence[str] | None:
        return self.numbers.names if self.outputs == "classes" else self.probe.classes

    @property
    def declares_classes(self) -> bool:  # type: ignore[override]
        return self.probe.declares_classes

    @property
    def outputs(self) -> Outputs:  # type: ignore[override]
        return self.probe.outputs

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
        notes = Notes([*said, *own.said], own.left_out, own.warnings + self.numbers.warnings(name))
        for layer, first in self._firsts.items():
            if first.share > 0.5:
                text = (
                    f"The first position dominates {Side(name, layer)} even after pooling, so the "
                    "scores are mostly about it. Leave it out with --drop-first (drop_first=True)."
                )
                notes.warn("first", Side(name, layer), text)
        return notes

    def release(self) -> None:
        self.probe.model.release()

    def pieces(self, batch: Batch) -> Iterator[tuple[Piece, Any]]:
        """Each with what the model is given for it."""
        for piece in batch.content:
            for some, given in self.probe.batches(piece.part.content):
                content = piece.part.content
                texts = content[some] if self.probe.on_texts else None
                yield Piece(Part(texts, piece.part.numbers[some]), piece.counts[some]), given

    def real(self, name: str, given: Any, positions: int) -> np.ndarray | None:
        """The positions that count. A mask applies only to a layer of its own length."""
        mask, shape = self.probe.model.mask(given, name), (size_of(given), positions)
        if mask is not None and mask.shape != shape:
            mask = None
        if self.drop_first:
            mask = np.ones(shape, bool) if mask is None else mask
            return np.asarray(mask & (mask.cumsum(axis=1) > 1))
        return mask

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        widths, start = self.widths, 0
        rows: dict[str, np.ndarray] = {}
        for piece, given in self.pieces(batch):
            found, count = self.probe.run(given, components), int(piece.counts.sum())
            for name in components:
                x = self._rows(name, found[name], given, piece, check=name != LOGITS)
                if name == LOGITS and self.outputs == "classes":
                    x = self.numbers.of(x[:, 0], self.probe.model.name)[:, None]
                if x.shape != (count, widths[name]):
                    raise InputError(
                        f"{self.probe.model.name}/{name} gave {x.shape} rows × features where "
                        f"{(count, widths[name])} were due: it changes from batch to batch, or "
                        "the subjects' masks differ. Leave that layer out, or pool it."
                    )
                if name not in rows:
                    rows[name] = np.empty((len(batch.ids), widths[name]), x.dtype)
                rows[name][start : start + count] = x
            start += count
        return rows

    def _rows(
        self, name: str, x: np.ndarray, given: Any, piece: Piece, *, check: bool = False
    ) -> np.ndarray:
        if x.ndim == 2:  # one prediction for a whole example, of which only one row will count
            return np.repeat(x, piece.counts, axis=0) if self.pool in _SEVERAL_ROWS else x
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
            raise InputError(f"Example {example} has no position left to pool. Remove it.")
        rows = pooling.to_rows(x, self.pool, real)
        if self.pool == "flatten" and self.probe.by_length:  # as if padded with zeros
            rows = np.pad(rows, [(0, 0), (0, max(0, self.widths[name] - rows.shape[1]))])
        averaged = x.ndim == 3 and self.pool in ("mean", "flatten")
        if check and averaged and rows.shape[1] == self.widths[name]:
            self._firsts[name].add(x, real, rows, self.pool)
        return rows

    def members(self, piece: Piece) -> list[np.ndarray]:
        """For each text, which of its tokens make up each of its words."""
        return [self.words.members(self.probe.model, text) for text in piece.part.content]

    def row_counts(self, part: Part, name: str) -> np.ndarray:
        """How many rows each example gives in a component. It runs the model only if it must."""
        if self.pool == "words":
            return np.array([self.words.count(text) for text in part.content])
        if self.pool != "positions":
            return np.ones(len(part.numbers), np.int64)
        counts = []
        for _, given in self.probe.batches(part.content):
            mask = self.probe.model.mask(given, name)
            if mask is not None and self.probe.follows_mask(name):
                positions = mask.shape[1]
            else:
                key = (name, *(getattr(array, "shape", ())[1:] for array in columns_of(given)))
                if key not in self._positions or is_raw(given):
                    self._positions[key] = pooling.by_position(
                        self.probe.run(given, [name])[name]
                    ).shape[1]
                positions = self._positions[key]
            real = self.real(name, given, positions)
            counts.append(np.full(size_of(given), positions) if real is None else real.sum(axis=1))
        return np.concatenate(counts)
