"""Trying a model on a few examples, and settling what a row is.

A row is a position if every component of every model has the same positions, and an example
otherwise.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.sources.models.batches import columns_of
from twinlens.lens.sources.models.examples import Listed, Part, Streamed
from twinlens.lens.sources.models.model import Model
from twinlens.lens.subjects import LOGITS

Shapes = Mapping[str, tuple[int, ...]]


class Probe:
    """A model, and the shapes that it gave for the first few examples."""

    def __init__(self, model: Model, examples: Listed | Streamed) -> None:
        if isinstance(examples, Listed) and not model.takes_padding:
            examples.part_size = 1
        first = _first_part(examples)
        self.model, self.examples, self.batch = (
            model,
            len(first.numbers),
            model.encode(first.content),
        )
        batch = self.batch
        self.mask = model.mask(batch)
        try:
            self.shapes: Shapes = {name: x.shape for name, x in self.run(batch).items()}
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

    def run(self, batch: Any, components: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """With the examples first, in the layouts that `pooling` expects."""
        found = self.model(batch, components)
        return {name: self.model.laid_out(name, x) for name, x in found.items()}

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
        return [*self.model.warnings, text] if unmasked else self.model.warnings

    def positions(self, name: str) -> tuple[int, ...]:
        shape = self.shapes[name]
        return shape[1:2] if len(shape) == 3 else shape[2:]

    @property
    def layers(self) -> list[str]:
        return [name for name in self.shapes if name != LOGITS]


def _first_part(examples: Listed | Streamed) -> Part:
    if isinstance(examples, Listed):
        return examples.take(np.arange(min(3, examples.count, examples.part_size)))
    for part in islice(examples.peek(), 1):
        return part
    raise InputError("The inputs are empty. If they come from a generator, it may be used up.")


def choose_pools(
    probes: Sequence[Probe], same_tokens: bool, images: bool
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
    return [pool or usual for pool in asked], [note] if sequences and not any(asked) else []
