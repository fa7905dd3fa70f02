"""A backend with its encoder and its components, ready to be run on one set of inputs."""

import math
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends import factored
from twinlens.lens.backends.base import (
    HEAD_INPUT,
    MASKED,
    Backend,
    Edit,
    Factoring,
    Head,
    ModelBatch,
    ModelInfo,
)
from twinlens.lens.backends.batches import (
    ASKED,
    columns_of,
    is_raw,
    rows_of,
    shortened,
    size_of,
    sizes_in,
    unpadded,
    without_marks,
)
from twinlens.lens.backends.infer import explaining_failure
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.encoding import Encoder
from twinlens.lens.inputs.text import TextEncoder
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.support.randomness import stream


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    source: Source
    encoder: Encoder
    info: ModelInfo
    """With its components."""
    notes: Notes
    first_examples: Any
    first: Any
    """Its batch for those few examples, which shows what its batches hold."""
    on_texts: bool
    seed: int

    @property
    def backend(self) -> Backend:
        return self.encoder.backend

    @property
    def layers(self) -> list[str]:
        return [name for name in self.info.components if name != LOGITS]

    @property
    def text(self) -> TextEncoder | None:
        """If the inputs are texts, and it is given their tokens."""
        return self.encoder.text if self.on_texts and self.encoder.tokenises else None

    @cached_property
    def fills_in_masks(self) -> bool:
        if self.info.predicts != MASKED or self.info.takes != "keywords":
            return False
        return ASKED in self.encoder.masked(self.first, 0, 0)

    @cached_property
    def has_targets(self) -> bool:
        """Whether there is a right token for each of its predictions."""
        outputs = self.info.components.get(LOGITS)
        return bool(outputs and outputs.per_token and self.encoder.targets(self.first) is not None)

    def positions_in(self, batch: Any, name: str) -> int | None:
        """How many a component has in a batch, if that is known without running it."""
        component = self.info.components[name]
        if component.per_token and (length := self.encoder.length(batch, name)) is not None:
            return length
        if any(map(is_raw, columns_of(batch))) or sizes_in(batch) != sizes_in(self.first):
            return None
        return math.prod(component.positions)

    def batches(self, content: Any) -> Iterator[tuple[slice, Any]]:
        """What it is given for some examples: all at once, in runs of one length, or alone."""
        count = size_of(content)
        size = 1 if self.info.batching == "alone" else self.source.batch_size or count
        for start in range(0, count, size):
            places = range(start, min(start + size, count))
            some = content if size >= count else rows_of(content, places)
            for run, batch in self._by_length(self.encoder.encode(some)):
                yield slice(places[run].start, places[run].stop), batch

    def _by_length(self, batch: Any) -> Iterator[tuple[slice, Any]]:
        keeps_padding = self.info.batching == "padded" or self.info.needs_padding
        mask = None if keeps_padding else self.encoder.mask(batch)
        if mask is None or mask.all() or not mask.any(axis=1).all():
            yield slice(None), batch
            return
        edges = np.flatnonzero((mask[1:] != mask[:-1]).any(axis=1)) + 1
        for start, stop in pairwise([0, *edges, len(mask)]):
            yield slice(start, stop), unpadded(rows_of(batch, range(start, stop)), mask[start:stop])

    def for_backend(self, batch: Any, examples: np.ndarray) -> ModelBatch:
        """A random model has draws of its own for each example, the same in every subject."""
        seed = stream("draws", self.seed, examples[0]).integers(2**32) if self.info.random else 0
        return ModelBatch(without_marks(batch), examples, int(seed))

    def run(
        self, batch: Any, examples: np.ndarray, record: Collection[str], edit: Edit | None = None
    ) -> dict[str, np.ndarray]:
        """Each in one of the layouts that `pooling` expects."""
        if not record:
            return {}
        tried = not (self.backend.info.components or self.info.exported)
        with nullcontext() if tried else explaining_failure(self.name, self.info, batch):
            found = self.backend.run(self.for_backend(batch, examples), record, edit)
        if absent := [name for name in record if name not in found]:
            raise InputError(f"{self.name} gives {absent[0]} only for some batches. Leave it out.")
        return {name: self.arranged(name, found[name], len(examples)) for name in record}

    def arranged(self, name: str, x: np.ndarray, examples: int) -> np.ndarray:
        layout = None if name == HEAD_INPUT else self.info.components[name].layout
        return x if layout is None else layout.checked(x, examples, f"{self.name}/{name}")

    def head(self) -> Head | None:
        """Its output layer, if its logits are a vocabulary for each token and come from that."""
        outputs = self.info.components.get(LOGITS)
        wide = outputs and outputs.per_token and outputs.width >= factored.FEWEST_CLASSES
        if not wide or not isinstance(self.backend, Factoring):
            return None
        one = shortened(rows_of(self.first, [0]), most=8)
        return self.backend.head(self.for_backend(one, np.arange(1)))
