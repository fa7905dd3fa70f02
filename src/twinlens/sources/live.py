"""Models that are run as the comparison goes, so that their activations are never all kept.

A row is a position if every component of every model has the same positions, and an example
otherwise. This module settles which, and makes the rows.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.sources import pooling
from twinlens.sources.batches import columns_of
from twinlens.sources.examples import Listed, Part, Streamed
from twinlens.sources.modules import TorchModel
from twinlens.subjects import LOGITS, Batch, Subject

Shapes = Mapping[str, tuple[int, ...]]


class Probed:
    """A model, and the shapes that it gave for the first few examples."""

    def __init__(self, model: TorchModel, examples: Listed | Streamed) -> None:
        if isinstance(examples, Listed) and not model.takes_padding:
            examples.part_size = 1
        self.model, self.first = model, (first := first_part(examples))
        batch = model.encode(first.content)
        self.mask = model.mask(batch)
        try:
            self.shapes: Shapes = {name: x.shape for name, x in model.run(batch).items()}
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            given = listing(getattr(column, "shape", "texts") for column in columns_of(batch))
            raise InputError(
                f"{model.name} failed on a batch of {given}: {str(error).strip()[:200]}. If it "
                "is not called as module(x) or module(**batch), pass forward= to twinlens.subject."
            ) from error
        self.classes, self.predicts = model.classes, model.predicts
        self.weight_bytes = model.weight_bytes
        if not self.shapes:
            raise InputError(f"{model.name} gave no tensor. Choose layers, or pass forward=.")
        for name, shape in self.shapes.items():
            if shape[0] != len(first.numbers):
                raise InputError(
                    f"{model.name}/{name} has shape {shape} for {len(first.numbers)} examples, so "
                    "its first axis is not the examples. Choose other layers."
                )

    @property
    def warnings(self) -> list[str]:
        length = None if self.mask is None else self.mask.shape[1]
        unmasked = [
            n for n, at in self.shapes.items() if len(at) == 3 and length not in (None, at[1])
        ]
        text = (
            f"The mask has {length} positions, which does not fit {listing(unmasked)} of "
            f"{self.model.name}, so padding counts there. Pass a mask= that fits, or other layers."
        )
        return self.model.warnings + [text] * bool(unmasked)

    def positions(self, name: str) -> tuple[int, ...]:
        shape = self.shapes[name]
        return shape[1:2] if len(shape) == 3 else shape[2:]

    @property
    def layers(self) -> list[str]:
        return [name for name in self.shapes if name != LOGITS]


def choose_pools(
    probes: Sequence[Probed], same_tokens: bool, images: bool
) -> tuple[list[str], list[str]]:
    """How each model's activations become rows, and a warning if that was not the obvious way."""
    asked = [probe.model.source.pool for probe in probes]
    layers = [(probe, name) for probe in probes for name in probe.layers or [LOGITS]]
    layouts = {probe.positions(name): f"{probe.model.name}/{name}" for probe, name in layers}
    lined_up = same_tokens and len(layouts) == 1 and () not in layouts
    if "positions" in asked:
        if not lined_up or set(asked) - {"positions", None}:
            shapes = (
                f"{name} has {' × '.join(map(str, at)) or 'none'}" for at, name in layouts.items()
            )
            raise InputError(
                "Positions can be rows only if every layer of every subject is taken by the same "
                f"ones, but {listing(shapes) if same_tokens else 'the tokenisers differ'}. "
                "Use pool='mean' or 'flatten'."
            )
        return ["positions"] * len(probes), []
    sequences = any(len(at) == 1 for at in layouts) and not images
    if lined_up and sequences and not any(asked):
        return ["positions"] * len(probes), []
    usual = next(filter(None, asked), "mean")
    why = "the layers' positions do not line up" if same_tokens else "the tokenisers differ"
    note = f"Each example is one row, its mean over positions, because {why}. Choose with pool."
    return [pool or usual for pool in asked], [note] * (sequences and not any(asked))


def without_first(real: np.ndarray) -> np.ndarray:
    return np.asarray(real & (real.cumsum(axis=1) > 1))


@dataclass(frozen=True)
class Piece:
    """A part of the examples, and how many rows each gives."""

    part: Part
    counts: np.ndarray


class Live(Subject):
    def __init__(self, probe: Probed, pool: str, drop_first: bool, output_fault: str = "") -> None:
        self.probe, self.pool, self._drop_first, self._fault = probe, pool, drop_first, output_fault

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
    def output_fault(self) -> str:
        return self._fault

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
        if self._drop_first:
            return without_first(np.ones((examples, positions), bool) if mask is None else mask)
        return mask

    def read(self, batch: Batch, components: Collection[str]) -> dict[str, np.ndarray]:
        model, widths, start = self.probe.model, self.widths, 0
        rows: dict[str, np.ndarray] = {}
        for piece in batch.content:
            given, count = model.encode(piece.part.content), int(piece.counts.sum())
            found = model.run(given, components)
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


def first_part(examples: Listed | Streamed) -> Part:
    if isinstance(examples, Listed):
        return examples.take(np.arange(min(3, examples.count, examples.part_size)))
    for part in islice(examples.peek(), 1):
        return part
    raise InputError("The inputs are empty. If they come from a generator, it may be used up.")


class RowCounter:
    """How many rows each example of a part gives, found without running a model if possible."""

    def __init__(self, subject: Live) -> None:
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
                x = probe.model.run(batch, [name])[name]
                self._positions[key] = pooling.by_position(x).shape[1]
            positions = self._positions[key]
        real = subject.real(batch, positions, examples)
        return np.full(examples, positions) if real is None else real.sum(axis=1)
