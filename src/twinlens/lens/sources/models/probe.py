"""Finding out by trying: a model is run on a few examples before the real pass.

The trials show each array's axes, whether padding leaks into real positions, and whether the model
is random or gives an example other values in a batch than alone.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from twinlens.errors import InputError, first_line, listing
from twinlens.lens.sources import pooling
from twinlens.lens.sources.classes import one_class_each
from twinlens.lens.sources.models import deferred
from twinlens.lens.sources.models.axes import Layout, Shape, Tried, find_layout, try_halved
from twinlens.lens.sources.models.batches import (
    ASKED,
    columns_of,
    field_of,
    inputs_of,
    is_raw,
    is_texts,
    rows_of,
    shortened,
    sign_of_padding,
    size_of,
    unpadded,
)
from twinlens.lens.sources.models.deferred import HEAD_INPUT
from twinlens.lens.sources.models.examples import Listed, Part, Streamed, first_examples
from twinlens.lens.sources.models.model import MASKED, Model
from twinlens.lens.sources.models.symptoms import first_dominates, gap
from twinlens.lens.subjects import LOGITS
from twinlens.support.memory import is_out_of_memory
from twinlens.support.randomness import stream

_EXAMPLES = 3
_PAIR = [2, 0]
"""The shortest comes last, and then first, which shows a layer that sorts its examples."""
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

    def __init__(
        self, model: Model, examples: Listed | Streamed, seed: int, *, shorten: bool = False
    ) -> None:
        """With `shorten`, long texts and tokens are tried on their first few only."""
        self.model, self.notes, self.seed = model, model.notes, seed
        self.by_length = False
        """Whether examples must be run without padding."""
        self._columns: np.ndarray | None = None
        self._random = False
        content = first_examples(examples, images=_EXAMPLES)
        uncut, content = content, shortened(content) if shorten else content
        self.on_texts = is_texts(content)
        if model.source.prefix and not is_texts(
            content if model.source.forward else inputs_of(content)
        ):
            raise InputError(f"{model.name} is not given texts, so it can take no prefix.")
        whole = model.encode(content)
        usual = self._first_trial(whole)
        self.mask = model.mask(self.batch)
        pair = rows_of(self.batch, _PAIR) if self.examples == _EXAMPLES else None
        fewer = self._attempt(pair)
        alone, example = self._without_padding()
        unpadded_arrays = self._attempt(alone)
        self._find_layouts(usual, Trial(pair, fewer), Trial(alone, unpadded_arrays))

        arranged = self._arranged(usual, self.examples)
        self.shapes = {name: x.shape for name, x in arranged.items()}
        self.example_values = sum(x[0].size for x in arranged.values())
        """About how many numbers one example gives, if the examples are all of one size."""
        if not is_raw(content) and content is not uncut:
            self.example_values *= (model.length(uncut) or 1) // (model.length(content) or 1)
        self._read_outputs(arranged)
        self.weight_bytes = model.weight_bytes
        self.first_dominates = any(
            first_dominates(x, self.real(self.batch, name, x.shape[1]))
            for name, x in arranged.items()
            if x.ndim == 3 and name != LOGITS
        )
        if fewer and (self._is_unsteady(arranged, self._arranged(fewer, 2))):
            model.one_at_a_time, self.by_length = True, bool(unpadded_arrays)
        elif unpadded_arrays:
            self.by_length = self._leaks(arranged, self._arranged(unpadded_arrays, 2), example)
        self._check_padding(whole)

    def _read_outputs(self, arranged: Found) -> None:
        model = self.model
        self.classes, self.declares_classes = model.classes, model.declares_classes
        self.predicts, self.vocabulary = model.predicts, model.vocabulary
        self.output_fault, self.outputs = model.output_fault, model.outputs
        self.multi_label = model.multi_label and self.outputs == "scores"
        fills_in = self.predicts == MASKED and not model.source.forward
        self.masks = fills_in and field_of(model.masked(self.batch, 0, 0), ASKED) is not None
        if fills_in and not self.masks:
            self.output_fault = (
                f"{model.name} must be asked about masked tokens; pass a tokenizer= that has a "
                "mask token, or batches that are masked and have labels"
            )
        targets = (
            None if model.source.forward or LOGITS not in arranged else model.targets(self.batch)
        )
        self.has_targets = targets is not None and self.positions(LOGITS) in [
            (targets.shape[1] + virtual,) for virtual in (0, model.virtual_tokens)
        ]
        self.lacks_start_token = self.has_targets and model.lacks_start_token(self.batch)
        self.token_limit = model.max_tokens if model.reads_text and self.on_texts else None
        if self.outputs == "classes" and self.class_count > 1:
            one_class_each(arranged[LOGITS], f"{model.name}/{LOGITS}")

    def real(self, batch: Any, name: str, positions: int) -> np.ndarray | None:
        """Which of a component's positions are the example's own, if a mask of that length says."""
        mask = self.model.mask(batch, name)
        if mask is None or positions - mask.shape[1] not in (0, self.model.virtual_tokens):
            return None
        mask = np.pad(mask, [(0, 0), (positions - mask.shape[1], 0)])
        return mask if len(mask) == size_of(batch) else None

    def positions(self, name: str) -> Shape:
        shape = self.shapes[name]
        return shape[1:2] if len(shape) == 3 else shape[2:]

    def follows_mask(self, name: str) -> bool:
        shape = self.positions(name)
        return len(shape) == 1 and self.real(self.batch, name, shape[0]) is not None

    def positions_in(self, batch: Any, name: str) -> int | None:
        """How many a component has in a batch, if that is known without running it."""

        def sizes(own: Any) -> list[Shape]:
            return [tuple(getattr(column, "shape", ())[1:]) for column in columns_of(own)]

        if any(map(is_raw, columns_of(batch))):
            return None
        if sizes(batch) == sizes(self.batch):
            return math.prod(self.positions(name))
        return self.model.length(batch) if name in self._follow_length else None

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

    def batches(self, part: Part) -> Iterator[tuple[slice, Any]]:
        """What the model is given for these examples: in batches, in runs of one length, or alone.

        Run each before taking the next, since that seeds a random model for its example.
        """
        count = len(part.numbers)
        size = 1 if self.model.one_at_a_time else self.model.source.batch_size or count
        for start in range(0, count, size):
            if self._random:
                draws = stream("draws", self.seed, part.numbers[start])
                self.model.draw = int(draws.integers(2**32))
            places = range(start, min(start + size, count))
            content = part.content if size >= count else rows_of(part.content, places)
            for some, batch in self._by_length(self.model.encode(content)):
                yield slice(places[some].start, places[some].stop), batch

    def _by_length(self, batch: Any) -> Iterator[tuple[slice, Any]]:
        mask = self.model.mask(batch) if self.by_length else None
        if mask is None or mask.all() or not mask.any(axis=1).all():
            yield slice(None), batch
            return
        edges = np.flatnonzero((mask[1:] != mask[:-1]).any(axis=1)) + 1
        for start, stop in pairwise([0, *edges, len(mask)]):
            yield slice(start, stop), unpadded(rows_of(batch, range(start, stop)), mask[start:stop])

    def run(self, batch: Any, components: Collection[str]) -> Found:
        found, count = self.model(batch, components) if components else {}, size_of(batch)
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
            return gap(alone.reshape(scores.shape), scores) <= self.model.tolerance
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
        if mask.shape not in shapes or self.model.keeps_padding:
            return None, 0
        twice = [int(mask.sum(axis=1).argmin())] * 2
        return unpadded(rows_of(self.batch, twice), mask[twice]), twice[0]

    def _find_layouts(self, usual: Found, pair: Trial, alone: Trial) -> None:
        model, length = self.model, self.model.length(self.batch)
        smaller, shapes = alone.batch, {name: x.shape for name, x in alone.found.items()}
        if not shapes or self.model.length(smaller) == length:
            needed = self.mask is not None or any(x.ndim > 2 for x in usual.values())
            smaller, shapes = try_halved(model, pair.batch) if needed and pair.found else (None, {})
        shorter = self.model.length(smaller) if shapes else None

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

    def _arranged(self, arrays: Found, examples: int) -> Found:
        return {
            name: layout.arrange(arrays[name], examples)
            for name, layout in self._layouts.items()
            if name in arrays and layout.fits(arrays[name])
        }

    def _alone(self, example: int) -> Found:
        with suppress(*_FAILURES):
            found = self.model(rows_of(self.batch, [example]))
            return {name: self.arrange(name, found[name], 1) for name in self.shapes}
        return {}

    def _is_unsteady(self, usual: Found, pair: Found) -> bool:
        """Whether it is random, or an example's values depend on the others in its batch."""
        model = self.model

        def moved(found: Found, rows: Any, by: float = model.tolerance) -> list[str]:
            return [name for name, x in found.items() if gap(x, usual[name][rows]) > by]

        def again() -> list[str]:
            return moved(self._arranged(self._attempt(self.batch), self.examples), slice(None))

        batched = not model.one_at_a_time
        alone = [self._alone(example) for example in (0, 1) if batched]
        changed = moved(pair, _PAIR) + [name for n, x in enumerate(alone) for name in moved(x, [n])]
        if not changed:
            return False
        if random := again():
            raise InputError(
                f"{model.name} gives other values in {listing(random, 3)} each time, even when "
                "it is seeded. Turn off its sampling, or seed its own generator in forward=."
            )
        model.draw ^= 1
        self._random = bool(again())
        if self._random:
            self.notes.said.append("random, so each example run alone, with draws from the seed")
        elif batched:
            if not all(alone) or (
                model.sequence_first and moved(pair, _PAIR, _MIXING) and self.mask is None
            ):
                raise InputError(
                    f"In {listing(dict.fromkeys(changed), 3)} of {model.name}, an example's values "
                    "depend on the others in its batch. Check batch_first, and that BatchNorm has "
                    "running statistics; or say how it is called with forward=."
                )
            self.notes.said.append("each example run alone, since a batch changes its values")
        return True

    def _leaks(self, padded: Found, alone: Found, example: int) -> bool:
        """With no padding to try, it is taken to leak, which can only cost time."""
        assert self.mask is not None
        for name, x in alone.items():
            own, other = pooling.by_position(padded[name])[example], pooling.by_position(x)[0]
            if self.follows_mask(name) and len(other) != len(own):
                padding = np.flatnonzero(~self.mask[example]) - self.mask.shape[1]
                own = np.delete(own, padding, axis=0)
            if gap(other, own) > self.model.tolerance:
                self.notes.said.append("run without padding, which changes its values")
                return True
        return bool(self.mask[example].all())

    def _check_padding(self, whole: Any) -> None:
        sequences = [name for name, shape in self.shapes.items() if len(shape) == 3]
        if self.mask is None and sequences and (sign := sign_of_padding(whole)):
            raise InputError(
                f"The batches of {self.model.name} {sign}, as if padded, but have no "
                "attention_mask. Add one to them, or pass mask=; all ones, if nothing is padding."
            )
        masked = (name for name in sequences if self.model.mask(self.batch, name) is not None)
        if not self.by_length and (unfit := [n for n in masked if not self.follows_mask(n)]):
            raise InputError(
                f"The mask does not fit the positions of {listing(unfit)} of {self.model.name}, so "
                "padding would count there. Pass a mask= that fits, or other layers."
            )
