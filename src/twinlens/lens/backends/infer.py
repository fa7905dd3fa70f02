"""Finding out by trying: a model that declares no components is first run on a few examples.

The trials show each array's axes, whether padding leaks into real positions, and whether the model
is random or gives an example other values in a batch than alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from twinlens.errors import InputError, first_line, listing
from twinlens.lens import pooling
from twinlens.lens.backends.axes import Tried, Undeclared, find_layout, try_halved
from twinlens.lens.backends.base import Component, Layered, ModelBatch, ModelInfo
from twinlens.lens.backends.batches import (
    columns_of,
    field_of,
    first_part,
    is_texts,
    rows_of,
    size_of,
    unpadded,
    without_marks,
)
from twinlens.lens.backends.layout import Layout
from twinlens.lens.backends.padding import GivenMask, length_of, mask_of, real_positions
from twinlens.lens.classes import one_class_each
from twinlens.lens.components import EMBEDDING, LOGITS, Shape
from twinlens.lens.notes import Notes
from twinlens.support.memory import is_out_of_memory, tolerating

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
_UNIT_LENGTH = 0.01
"""How far bfloat16 can leave a normalised vector from length 1."""

Found = dict[str, np.ndarray]


class Trial(NamedTuple):
    batch: Any
    found: Found
    """Nothing, if the model failed on it."""


class RefusedShape(InputError):
    """An export fails on tokens of a shape that it declares that it takes."""

    def __init__(self, subject: str, failure: str) -> None:
        super().__init__(f"{subject} fails {failure}. Export it again, for any batch and length.")
        self.subject, self.failure = subject, failure


def infer(model: Undeclared, info: ModelInfo, batch: Any, notes: Notes) -> tuple[ModelInfo, Trial]:
    """The `info` with its components and its way of batching; and what a few examples gave."""
    trials = _Trials(model, info, batch, notes)
    return trials.info(), Trial(trials.batch, trials.arranged)


def few_examples(batch: Any, given: GivenMask) -> Any:
    """Three of them, of which the last is the shortest."""
    size, mask = size_of(batch), mask_of(batch, given)
    chosen = np.arange(_EXAMPLES) % size
    if mask is not None and len(mask) == size:
        chosen[-1] = np.where(mask.any(axis=1), mask.sum(axis=1), np.inf).argmin()
    return rows_of(batch, chosen)


@contextmanager
def explaining_failure(name: str, info: ModelInfo, batch: Any) -> Iterator[None]:
    """For the first time that a model meets a kind of batch."""
    try:
        yield
    except _FAILURES as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        given = listing(getattr(column, "shape", "texts") for column in columns_of(batch))
        if info.exported and field_of(batch, "input_ids") is not None:
            shape = " × ".join(map(str, field_of(batch, "input_ids").shape))
            raise RefusedShape(name, f"on {shape} tokens: {first_line(error)}") from error
        raise InputError(
            f"{name} failed on a batch of {given}: {first_line(error)}. {info.how_to_call}"
        ) from error


def gap(x: np.ndarray, y: np.ndarray) -> float:
    """The greatest distance between two arrays' rows, as a share of the rows' length."""
    if x.shape != y.shape:
        return math.inf
    if x.dtype.kind not in "f":  # predicted classes
        return float((x != y).any())
    x, y = (np.nan_to_num(pooling.by_position(z), posinf=0, neginf=0) for z in (x, y))
    lengths = np.linalg.norm(y, axis=-1)
    scale = lengths + 0.01 * lengths.mean() + 1e-30
    return float((np.linalg.norm(x - y, axis=-1) / scale).max(initial=0))


class _Trials:
    def __init__(self, model: Undeclared, info: ModelInfo, whole: Any, notes: Notes) -> None:
        self._model, self._info, self._notes = model, info, notes
        self._given_mask, self._seed = model.source.mask, 0
        self._random = self._one_at_a_time = False
        usual = self._first_trial(whole)
        self._mask = mask_of(self.batch, self._given_mask)
        pair = rows_of(self.batch, _PAIR) if self._examples == _EXAMPLES else None
        self._pair = Trial(pair, self._attempt(pair))
        alone, self._shortest = self._without_padding()
        self._unpadded = Trial(alone, self._attempt(alone))
        self._find_layouts(usual)
        self.arranged = self._arranged(usual, self._examples)

    def info(self) -> ModelInfo:
        components = {name: self._component(name, x) for name, x in self.arranged.items()}
        if self._info.outputs == "classes" and LOGITS in components:
            one_class_each(self.arranged[LOGITS], f"{self._model.name}/{LOGITS}")
        batching = self._batching()
        needs_padding = not self._unpadded.found
        if batching == "padded" or needs_padding:
            self._require_masks_to_fit()
        learned = self._model.backend.info  # some things show only when it runs
        return replace(
            self._info,
            components=components,
            batching=batching,
            needs_padding=needs_padding,
            random=self._random,
            normalised=self._normalises(),
            output_fault=learned.output_fault,
            classes=learned.classes,
            declares_classes=learned.declares_classes,
            bottleneck_layers=learned.bottleneck_layers,
        )

    def _normalises(self) -> bool | None:
        if (x := self.arranged.get(EMBEDDING)) is None or not np.isfinite(x).all():
            return None
        return bool(np.allclose(np.linalg.norm(x, axis=-1), 1, atol=_UNIT_LENGTH))

    def _component(self, name: str, x: np.ndarray) -> Component:
        width, positions = (
            (x.shape[-1], x.shape[1:-1]) if x.ndim <= 3 else (x.shape[1], x.shape[2:])
        )
        per_token = self._follows_mask(name) or name in self._follow_length
        if name == LOGITS and self._info.predicts:
            per_token |= positions == (length_of(self.batch, self._given_mask, name),)
        return Component(width, positions, per_token, self._layouts[name])

    def _follows_mask(self, name: str) -> bool:
        x, virtual = self.arranged[name], self._info.text.virtual_tokens if self._info.text else 0
        if x.ndim != 3:
            return False
        return real_positions(self.batch, self._given_mask, name, x.shape[1], virtual) is not None

    # Running it

    def _batch(self, batch: Any) -> ModelBatch:
        return ModelBatch(without_marks(batch), np.arange(size_of(batch)), self._seed)

    def _run(self, batch: Any) -> Found:
        if not self._one_at_a_time:
            return self._model.backend.run(self._batch(batch), None, None)
        alone = (rows_of(batch, [number]) for number in range(size_of(batch)))
        parts = [self._model.backend.run(self._batch(each), None, None) for each in alone]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _attempt(self, batch: Any) -> Found:
        with tolerating(*_FAILURES):
            return {} if batch is None else self._run(batch)
        return {}

    def _shapes(self, batch: Any) -> dict[str, Shape]:
        """Of whichever arrays it gives for a batch that it may well fail on."""
        if isinstance(self._model.backend, Layered):
            return self._model.backend.shapes_until_failure(self._batch(batch))
        with tolerating(Exception):
            return {name: x.shape for name, x in self._run(batch).items()}
        return {}

    def _first_trial(self, whole: Any) -> Found:
        """On a few examples; or, if the batch cannot be taken apart, on all of it."""
        self.batch, self._examples = few_examples(whole, self._given_mask), _EXAMPLES
        with tolerating(*_FAILURES):
            return self._run(self.batch)
        if self._info.exported:  # tracing can fix the size of a batch without declaring it
            self._one_at_a_time = True
            with tolerating(*_FAILURES):
                found = self._run(self.batch)
                self._notes.said.append("each example run alone, since it fails on more")
                return found
            self._one_at_a_time = False
        self.batch, self._examples = whole, size_of(whole)
        with explaining_failure(self._model.name, self._info, whole):
            return self._run(whole)

    def _without_padding(self) -> tuple[Any, int]:
        """Two copies of the shortest example, alone; and which it is."""
        mask, text = self._mask, self._info.text
        if mask is None or len(mask) != self._examples or not mask.any(axis=1).all():
            return None, 0
        shapes = (tuple(getattr(column, "shape", ())[:2]) for column in columns_of(self.batch))
        if mask.shape not in shapes or (text and text.fixed_length):
            return None, 0
        twice = [int(mask.sum(axis=1).argmin())] * 2
        return unpadded(rows_of(self.batch, twice), mask[twice]), twice[0]

    # Its axes

    def _find_layouts(self, usual: Found) -> None:
        model, pair, length = self._model, self._pair, length_of(self.batch, self._given_mask)
        smaller = self._unpadded.batch
        shapes = {name: x.shape for name, x in self._unpadded.found.items()}
        if not shapes or length_of(smaller, self._given_mask) == length:
            needed = self._mask is not None or any(x.ndim > 2 for x in usual.values())
            smaller, shapes = None, {}
            if needed and pair.found:
                smaller, shapes = try_halved(self._shapes, pair.batch)
        shorter = length_of(smaller, self._given_mask) if shapes else None

        self._layouts: dict[str, Layout] = {}
        self._follow_length: set[str] = set()
        """The components that shrank with the number of tokens."""
        peculiar = defaultdict(list)
        for name, x in usual.items():
            layout = find_layout(
                model,
                name,
                Tried(x.shape, self._examples, length),
                Tried(pair.found[name].shape, 2, length) if name in pair.found else None,
                Tried(shapes[name], 2, shorter) if name in shapes else None,
                masked=self._mask is not None,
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
                    f"{model.name}/{name} has shape {x.shape} for {self._examples} examples, and "
                    "no axis of it is theirs alone. Choose other layers."
                )
            else:
                self._notes.left_out[name] = f"{name} (no axis of examples)"
        if not self._layouts:
            raise InputError(
                f"{model.name} gave no array with a row for each example: for {self._examples} "
                f"examples, {listing(x.shape for x in usual.values()) or 'nothing'}. Return "
                "one row for each, or choose other layers."
            )
        for how, names in peculiar.items():
            if how and (shown := [name for name in names if name not in self._info.on_request]):
                self._notes.said.append(f"{how} in {listing(shown)}")

    def _arranged(self, arrays: Found, examples: int) -> Found:
        return {
            name: layout.arrange(arrays[name], examples)
            for name, layout in self._layouts.items()
            if name in arrays and layout.fits(arrays[name])
        }

    # Its batches

    def _batching(self) -> Literal["padded", "unpadded", "alone"]:
        given = self.batch if self._model.source.forward else first_part(self.batch)
        sequences = any(x.ndim > 2 for x in self.arranged.values())
        alone = self._info.batching == "alone" or field_of(self.batch, "pixel_mask") is not None
        alone = alone or self._one_at_a_time
        if self._info.pads_unseen and is_texts(given) and sequences:
            alone = True
            self._notes.said.append("each text run alone, with every position that it gave")
        if (self._pair.found and self._is_unsteady(batched=not alone)) or alone:
            return "alone"
        return "unpadded" if self._unpadded.found and self._leaks() else "padded"

    def _alone(self, example: int) -> Found:
        with tolerating(*_FAILURES):
            found, model = self._run(rows_of(self.batch, [example])), self._model.name
            return {
                name: layout.checked(found[name], 1, f"{model}/{name}")
                for name, layout in self._layouts.items()
            }
        return {}

    def _is_unsteady(self, *, batched: bool) -> bool:
        """Whether it is random, or an example's values depend on the others in its batch."""
        model, usual, pair = self._model, self.arranged, self._arranged(self._pair.found, 2)

        def moved(found: Found, rows: Any, by: float = self._info.tolerance) -> list[str]:
            return [name for name, x in found.items() if gap(x, usual[name][rows]) > by]

        def again() -> list[str]:
            return moved(self._arranged(self._attempt(self.batch), self._examples), slice(None))

        alone = [self._alone(example) for example in (0, 1) if batched]
        changed = moved(pair, _PAIR) + [name for n, x in enumerate(alone) for name in moved(x, [n])]
        if not changed:
            return False
        if random := again():
            raise InputError(
                f"{model.name} gives other values in {listing(random, 3)} each time, even when "
                "it is seeded. Turn off its sampling, or seed its own generator in forward=."
            )
        self._seed = 1
        self._random = bool(again())
        if self._random:
            self._notes.said.append("random, so each example run alone, with draws from the seed")
        elif batched:
            mixes = self._info.sequence_first and moved(pair, _PAIR, _MIXING)
            if not all(alone) or (mixes and self._mask is None):
                raise InputError(
                    f"In {listing(dict.fromkeys(changed), 3)} of {model.name}, an example's values "
                    "depend on the others in its batch. Check batch_first, and that BatchNorm has "
                    "running statistics; or say how it is called with forward=."
                )
            self._notes.said.append("each example run alone, since a batch changes its values")
        return True

    def _leaks(self) -> bool:
        """With no padding to try, it is taken to leak, which can only cost time."""
        assert self._mask is not None
        real = self._mask[self._shortest]
        for name, x in self._arranged(self._unpadded.found, 2).items():
            own = pooling.by_position(self.arranged[name])[self._shortest]
            other = pooling.by_position(x)[0]
            if self._follows_mask(name) and len(other) != len(own):
                own = np.delete(own, np.flatnonzero(~real) - len(real), axis=0)
            if gap(other, own) > self._info.tolerance:
                self._notes.said.append("run without padding, which changes its values")
                return True
        return bool(real.all())

    def _require_masks_to_fit(self) -> None:
        unfit = [
            name
            for name, x in self.arranged.items()
            if x.ndim == 3
            and mask_of(self.batch, self._given_mask, name) is not None
            and not self._follows_mask(name)
        ]
        if unfit:
            raise InputError(
                f"The mask does not fit the positions of {listing(unfit)} of {self._model.name}, "
                "so padding would count there. Pass a mask= that fits, or other layers."
            )
