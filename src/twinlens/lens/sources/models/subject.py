"""A model as a subject. It is run as the comparison goes, so its activations are never all kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.sources import pooling
from twinlens.lens.sources.models.batches import columns_of
from twinlens.lens.sources.models.examples import Part
from twinlens.lens.sources.models.probe import Probe
from twinlens.lens.subjects import LOGITS, Batch, Subject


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
    output_fault: str = ""
    position_fault: str = ""

    @property
    def widths(self) -> dict[str, int]:
        return {
            name: int(np.prod(shape[1:]))
            if self.pool == "flatten" and name != LOGITS
            else shape[-1 if len(shape) <= 3 else 1]
            for name, shape in self.probe.shapes.items()
        }

    @property
    def classes(self) -> Sequence[str] | None:
        return self.probe.classes

    @property
    def weight_bytes(self) -> int:
        return self.probe.weight_bytes

    def release(self) -> None:
        self.probe.model.release()

    def real(self, batch: Any, positions: int, examples: int) -> np.ndarray | None:
        """The positions that count. A mask applies only to a layer of its own length."""
        mask = self.probe.model.mask(batch)
        if mask is not None and mask.shape != (examples, positions):
            mask = None
        if self.drop_first:
            mask = np.ones((examples, positions), bool) if mask is None else mask
            return np.asarray(mask & (mask.cumsum(axis=1) > 1))
        return mask

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        model, widths, start = self.probe.model, self.widths, 0
        rows: dict[str, np.ndarray] = {}
        for piece in batch.content:
            given, count = model.encode(piece.part.content), int(piece.counts.sum())
            found = self.probe.run(given, components)
            for name in components:
                x = self._rows(name, found[name], given, piece) if name in found else np.empty(0)
                if x.shape != (count, widths[name]):
                    raise InputError(
                        f"{model.name}/{name} gave {x.shape} rows × features where "
                        f"{(count, widths[name])} were due: it changes from batch to batch, or "
                        "the subjects' masks differ. Leave that layer out, or pool it."
                    )
                if name not in rows:
                    rows[name] = np.empty((len(batch.ids), widths[name]), x.dtype)
                rows[name][start : start + count] = x
            start += count
        return rows

    def _rows(self, name: str, x: np.ndarray, given: Any, piece: Piece) -> np.ndarray:
        if x.ndim == 2:  # one prediction for a whole example, of which only one row will count
            return np.repeat(x, piece.counts, axis=0) if self.pool == "positions" else x
        real = self.real(given, pooling.by_position(x).shape[1], len(x))
        if real is not None and self.pool != "positions" and not real.any(axis=1).all():
            example = piece.part.numbers[real.any(axis=1).argmin()]
            raise InputError(f"Example {example} has no position left to pool. Remove it.")
        return pooling.to_rows(x, self.pool, real)


class RowCounter:
    """How many rows each example of a part gives, found without running a model if possible."""

    def __init__(self, subject: ModelSubject) -> None:
        self._subject = subject
        self._positions: dict[tuple[Any, ...], int] = {}

    def __call__(self, part: Part) -> np.ndarray:
        subject, examples = self._subject, len(part.numbers)
        if subject.pool != "positions":
            return np.ones(examples, np.int64)
        probe = subject.probe
        name, batch = (probe.layers or [LOGITS])[0], probe.model.encode(part.content)
        mask = probe.model.mask(batch)
        if (
            mask is not None
            and probe.mask is not None
            and probe.mask.shape[1:] == probe.positions(name)
        ):
            positions = mask.shape[1]
        else:
            key = tuple(getattr(array, "shape", ())[1:] for array in columns_of(batch))
            if key not in self._positions:
                x = probe.run(batch, [name])[name]
                self._positions[key] = pooling.by_position(x).shape[1]
            positions = self._positions[key]
        real = subject.real(batch, positions, examples)
        return np.full(examples, positions) if real is None else real.sum(axis=1)
