"""Finding out by trying: a model is run on a few examples before the real pass.

Three trials show each array's axes, whether padding leaks into real positions, and whether the
model is random or mixes the examples of a batch.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from twinlens.errors import InputError, first_line, listing
from twinlens.lens.sources import pooling
from twinlens.lens.sources.classes import one_class_each
from twinlens.lens.sources.models import deferred
from twinlens.lens.sources.models.batches import (
    columns_of,
    halved,
    is_raw,
    rows_of,
    shortened,
    sign_of_padding,
    size_of,
    unpadded,
)
from twinlens.lens.sources.models.deferred import HEAD_INPUT
from twinlens.lens.sources.models.examples import Listed, Streamed
from twinlens.lens.sources.models.layout import Layout, Shape, Tried, find_layout
from twinlens.lens.sources.models.model import Model
from twinlens.lens.subjects import LOGITS
from twinlens.support.memory import is_out_of_memory

_EXAMPLES = 3
_FAILURES = (
    RuntimeError,
    TypeError,
    ValueError,
    IndexError,
    AssertionError,
    KeyError,
    AttributeError,
)
_MIXING = 0.05
"""A quantised model scales each batch as a whole, and that moves its activations by less."""

Found = dict[str, np.ndarray]


class Trial(NamedTuple):
    batch: Any
    found: Found
    """Nothing, if the model failed on it."""


class Probe:
    """A model, and what its first few examples showed of it."""

    def __init__(self, model: Model, examples: Listed | Streamed, *, shorten: bool = False) -> None:
        """With `shorten`, long texts and tokens are tried on their first few only."""
        self.model, self.notes = model, model.notes
        self.by_length = False
        """Whether examples must be run without padding."""
        self._columns: np.ndarray | None = None
        content = _first_examples(examples)
        content = shortened(content) if shorten else content
        self.on_texts = is_raw(content) and isinstance(content[0], str)
        whole = model.encode(content)
        usual = self._first_trial(whole)
        self.mask = model.mask(self.batch)
        pair = rows_of(self.batch, [1, 0]) if self.examples == _EXAMPLES else None
        fewer = self._attempt(pair)
        alone, example = self._without_padding()
        unpadded_arrays = self._attempt(alone)
        self._find_layouts(usual, Trial(pair, fewer), Trial(alone, unpadded_arrays))

        arranged = self._arranged(usual, self.examples)
        self.shapes = {name: x.shape for name, x in arranged.items()}
        self.classes, self.weight_bytes = model.classes, model.weight_bytes
        self.declares_classes = model.declares_classes
        self.predicts, self.vocabulary = model.predicts, model.vocabulary
        self.output_fault, self.outputs = model.output_fault, model.source.outputs or "scores"
        if self.outputs == "classes" and self.class_count > 1:
            one_class_each(arranged[LOGITS], f"{model.name}/{LOGITS}")
        if fewer and not model.one_at_a_time:
            self._check_steadiness(arranged, self._arranged(fewer, 2))
        if unpadded_arrays and self.mask is not None:
            real = self.mask[example]
            self.by_length = self._leaks(
                arranged, self._arranged(unpadded_arrays, 2), example, real
            )
        self._note_padding(whole)

    def positions(self, name: str) -> Shape:
        shape = self.shapes[name]
        return shape[1:2] if len(shape) == 3 else shape[2:]

    def follows_mask(self, name: str) -> bool:
        mask = self.model.mask(self.batch, name)
        return mask is not None and mask.shape[1:] == self.positions(name)

    def positions_in(self, batch: Any, name: str) -> int | None:
        """How many a component has in a batch, if that is known without running it."""

        def sizes(own: Any) -> list[Shape]:
            return [tuple(getattr(column, "shape", ())[1:]) for column in columns_of(own)]

        if any(map(is_raw, columns_of(batch))):
            return None
        if sizes(batch) == sizes(self.batch):
            return math.prod(self.positions(name))
        return self._length(batch) if name in self._follow_length else None

    @property
    def layers(self) -> list[str]:
        return [name for name in self.shapes if name != LOGITS]

    @property
    def class_count(self) -> int:
        return int(self.shapes.get(LOGITS, (0,))[-1])

    def take_classes(self, columns: np.ndarray) -> None:
        assert self.classes is not None
        self.classes = [self.classes[column] for column in columns]
        self._columns = columns if self._columns is None else self._columns[columns]
        self.shapes[LOGITS] = (*self.shapes[LOGITS][:-1], len(columns))

    # The real pass

    def batches(self, content: Any) -> Iterator[tuple[slice, Any]]:
        """What the model is given for these examples: all of them, or each run of one length."""
        if self.model.one_at_a_time:
            for place in range(size_of(content)):
                yield slice(place, place + 1), self.model.encode(rows_of(content, [place]))
            return
        batch = self.model.encode(content)
        mask = self.model.mask(batch) if self.by_length else None
        if mask is None or mask.all() or not mask.any(axis=1).all():
            yield slice(None), batch
            return
        edges = np.flatnonzero((mask[1:] != mask[:-1]).any(axis=1)) + 1
        for start, stop in pairwise([0, *edges, len(mask)]):
            yield slice(start, stop), unpadded(rows_of(batch, range(start, stop)), mask[start:stop])

    def run(self, batch: Any, components: Collection[str]) -> Found:
        found, count = self.model(batch, components), size_of(batch)
        if absent := [name for name in components if name not in found]:
            raise InputError(
                f"{self.model.name} gives {absent[0]} only for some batches. Leave it out."
            )
        return {
            name: found[name] if name == HEAD_INPUT else self.arrange(name, found[name], count)
            for name in components
        }

    def defers(self, rows: int) -> bool:
        """Whether the outputs of so many positions are better worked out a slice at a time."""
        large = self.positions(LOGITS) and rows * self.class_count > deferred.MOST_SCORES
        return bool(large and self._head_works_alone)

    def head(self, states: np.ndarray) -> np.ndarray:
        scores = self.model.head(states, self.batch)
        return scores if self._columns is None else scores[:, self._columns]

    @cached_property
    def _head_works_alone(self) -> bool:
        with suppress(*_FAILURES, NotImplementedError):
            states = self.run(self.batch, [HEAD_INPUT])[HEAD_INPUT]
            scores = self.run(self.batch, [LOGITS])[LOGITS]
            alone = self.head(states.reshape(-1, states.shape[2]))
            return _gap(alone.reshape(scores.shape), scores) <= self.model.tolerance
        return False

    def arrange(self, name: str, x: np.ndarray, examples: int) -> np.ndarray:
        """One of the model's own arrays, in one of the layouts that `pooling` expects."""
        layout = self._layouts[name]
        if examples == 1 and not layout.fits(x):  # squeezed
            x = np.expand_dims(x, layout.examples)
        if not layout.fits(x):
            raise InputError(
                f"{self.model.name}/{name} changes its axes between batches. Leave it out."
            )
        x = layout.arrange(x, examples)
        if len(x) != examples:
            raise InputError(
                f"{self.model.name}/{name} has {len(x):,} rows for a batch of {examples:,} "
                "examples. Return one for each."
            )
        return x if name != LOGITS or self._columns is None else x[..., self._columns]

    # The trials

    def _first_trial(self, whole: Any) -> Found:
        """On a few examples; or, if the batch cannot be taken apart, on all of it."""
        size, mask = size_of(whole), self.model.mask(whole)
        chosen = np.arange(_EXAMPLES) % size
        if mask is not None and len(mask) == size:
            chosen[-1] = np.where(mask.any(axis=1), mask.sum(axis=1), np.inf).argmin()
        self.batch, self.examples = rows_of(whole, chosen), _EXAMPLES
        with suppress(*_FAILURES):
            return self.model(self.batch)
        self.batch, self.examples = whole, size
        try:
            return self.model(whole)
        except InputError:
            raise
        except _FAILURES as error:
            if is_out_of_memory(error):
                raise
            given = listing(getattr(column, "shape", "texts") for column in columns_of(whole))
            raise InputError(
                f"{self.model.name} failed on a batch of {given}: {first_line(error)}. "
                + self.model.how_to_call
            ) from error

    def _attempt(self, batch: Any) -> Found:
        with suppress(*_FAILURES):
            return {} if batch is None else self.model(batch)
        return {}

    def _without_padding(self) -> tuple[Any, int]:
        """Two copies of the shortest example, alone; and which it is."""
        mask = self.mask
        if mask is None or len(mask) != self.examples or not mask.any(axis=1).all():
            return None, 0
        shapes = (tuple(getattr(column, "shape", ())[:2]) for column in columns_of(self.batch))
        if mask.shape not in shapes:
            return None, 0
        twice = [int(mask.sum(axis=1).argmin())] * 2
        return unpadded(rows_of(self.batch, twice), mask[twice]), twice[0]

    def _length(self, batch: Any) -> int | None:
        if (mask := self.model.mask(batch)) is not None:
            return int(mask.shape[1])
        matrices = (each for each in columns_of(batch) if getattr(each, "ndim", 0) == 2)
        ids = (each for each in matrices if "int" in str(getattr(each, "dtype", "")))
        return next((int(column.shape[1]) for column in ids), None)

    def _find_layouts(self, usual: Found, pair: Trial, alone: Trial) -> None:
        model, length = self.model, self._length(self.batch)
        smaller, shapes = alone.batch, {name: x.shape for name, x in alone.found.items()}
        if not shapes or self._length(smaller) == length:
            needed = self.mask is not None or any(x.ndim > 2 for x in usual.values())
            smaller, shapes = self._halved(pair.batch) if needed and pair.found else (None, {})
        shorter = self._length(smaller) if shapes else None

        self._layouts: dict[str, Layout] = {}
        self._follow_length: set[str] = set()
        """The components that have a position for each token."""
        peculiar = defaultdict(list)
        for name, x in usual.items():
            layout = find_layout(
                model,
                name,
                Tried(x.shape, self.examples, length),
                Tried(pair.found[name].shape, 2, length) if name in pair.found else None,
                Tried(shapes[name], 2, shorter) if name in shapes else None,
                masked=self.mask is not None,
            )
            if layout:
                self._layouts[name] = layout
                peculiar[layout.peculiarity].append(name)
                if len(layout.positions) == 1 and not layout.folded and name in shapes:
                    tried = (x.shape[layout.positions[0]], shapes[name][layout.positions[0]])
                    if length != shorter and tried == (length, shorter):
                        self._follow_length.add(name)
            elif name in (model.source.layers or ()):
                raise InputError(
                    f"{model.name}/{name} has shape {x.shape} for {self.examples} examples, and no "
                    "axis of it is theirs alone. Choose other layers."
                )
            else:
                self.notes.left_out.append(f"{name} (no axis of examples)")
        if not self._layouts:
            raise InputError(
                f"{model.name} gave no array with a row for each example: for {self.examples} "
                f"examples, {listing(x.shape for x in usual.values()) or 'nothing'}. Return "
                "one row for each, or choose other layers."
            )
        self.notes.said += [f"{how} in {listing(names)}" for how, names in peculiar.items() if how]

    def _halved(self, batch: Any) -> tuple[Any, dict[str, Shape]]:
        """The way of halving that the model gets furthest with. Two equally good show nothing."""
        tried = [(each, self.model.shapes(each)) for each in halved(batch)]
        tried.sort(key=lambda each: -len(each[1]))
        tie = len(tried) > 1 and len(tried[0][1]) == len(tried[1][1])
        return (None, {}) if tie or not tried else tried[0]

    def _arranged(self, arrays: Found, examples: int) -> Found:
        return {
            name: layout.arrange(arrays[name], examples)
            for name, layout in self._layouts.items()
            if name in arrays and layout.fits(arrays[name])
        }

    def _check_steadiness(self, usual: Found, swapped: Found) -> None:
        name, tolerance = self.model.name, self.model.tolerance
        gaps = {key: _gap(x, usual[key][[1, 0]]) for key, x in swapped.items()}
        if max(gaps.values(), default=0) <= tolerance:
            return
        again = self._arranged(self._attempt(self.batch), self.examples)
        if random := [key for key, x in again.items() if _gap(x, usual[key]) > tolerance]:
            text = (
                f"{name} is random even in evaluation mode: the same inputs gave other values in "
                f"{listing(random, 3)}, so its scores are too low, even against itself. Turn off "
                "its masking, dropout or sampling, as with config.mask_ratio = 0."
            )
            self.notes.warn("random model", name, text)
        elif mixed := [key for key, gap in gaps.items() if gap > _MIXING]:
            text = (
                f"In {listing(mixed, 3)} of {name}, an example's values depend on the others in "
                "its batch, and so do the scores. Check batch_first, that batches have the "
                "examples first, and that BatchNorm has running statistics."
            )
            self.notes.warn("batch", name, text)

    def _leaks(self, padded: Found, alone: Found, example: int, real: np.ndarray) -> bool:
        """With no padding to try, it is taken to leak, which can only cost time."""
        for name, x in alone.items():
            own = pooling.by_position(padded[name])[example]
            own = own[real] if len(own) == len(real) and x.ndim > 2 else own
            if _gap(pooling.by_position(x)[0], own) > self.model.tolerance:
                self.notes.said.append("run without padding, which changes its values")
                return True
        return bool(real.all())

    def _note_padding(self, whole: Any) -> None:
        sequences = any(len(shape) == 3 for shape in self.shapes.values())
        if self.mask is None and sequences and (sign := sign_of_padding(whole)):
            text = (
                f"The batches of {self.model.name} {sign}, as if padded, but have no "
                "attention_mask, so every position counts. Add one to them, or pass mask=."
            )
            self.notes.warn("padding", self.model.name, text)
        masks = {
            name: self.model.mask(self.batch, name)
            for name, at in self.shapes.items()
            if len(at) == 3
        }
        unfit = [
            n
            for n, mask in masks.items()
            if mask is not None and mask.shape[1:] != self.positions(n)
        ]
        if unfit and not self.by_length:
            text = (
                f"The mask does not fit the positions of {listing(unfit)} of {self.model.name}, so "
                "padding counts there. Pass a mask= that fits, or other layers."
            )
            self.notes.warn("padding", self.model.name, text)


def _gap(x: np.ndarray, y: np.ndarray) -> float:
    """The greatest distance between two arrays' rows, as a share of the rows' length."""
    if x.shape != y.shape:
        return math.inf
    if x.dtype.kind not in "f":  # predicted classes
        return float((x != y).any())
    x, y = (np.nan_to_num(pooling.by_position(z), posinf=0, neginf=0) for z in (x, y))
    lengths = np.linalg.norm(y, axis=-1)
    scale = lengths + 0.01 * lengths.mean() + 1e-30
    return float((np.linalg.norm(x - y, axis=-1) / scale).max(initial=0))


def _first_examples(examples: Listed | Streamed) -> Any:
    """Of texts, short ones of different lengths: they are quick, and have padding."""
    if isinstance(examples, Streamed):
        for part in islice(examples.peek(), 1):
            return part.content
        raise InputError("The inputs are empty. If they come from a generator, it may be used up.")
    numbers = np.arange(min(examples.count, _EXAMPLES if examples.images else 64))
    if examples.texts:
        numbers = np.argsort(
            [len(examples.items[number].split()) for number in numbers], kind="stable"
        )
        numbers = numbers[[len(numbers) // 2, len(numbers) // 4, 0]]
    if not len(numbers):
        raise InputError("The inputs are empty. Give some examples.")
    return examples.take(numbers).content
