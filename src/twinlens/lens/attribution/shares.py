"""Estimating every block's and every matrix's share of the divergence.

A block's own error δ is how far its output moves when both models' blocks get the same input, and a
matrix's likewise. One backward pass gives the gradient g that turns a change there into divergence,
so the share is ⟨g, δ⟩. It is a first-order estimate, and is exactly 0 for a part that is intact.

The prototype of the method took a block's share to be the rise in ⟨g, Δh⟩ across it. That credits
intact blocks with whatever is not linear in the damage before them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.attribution.divergence import difference, inner
from twinlens.lens.attribution.pair import Pair
from twinlens.lens.attribution.sample import Sample
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.row_index import Batch
from twinlens.lens.sources.model_subject import Call

_STANDS_OUT = 4


@dataclass
class Estimates:
    """Each array has a part of the divergence for each example of the sample."""

    whole: np.ndarray
    blocks: dict[str, np.ndarray]
    """By the component that each gives."""
    matrices: dict[str, np.ndarray] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """For each matrix, the component of its block."""
    modules: dict[str, str] = field(default_factory=dict)
    """For each component, the module that gives it, if that is known."""
    errors: dict[str, float] = field(default_factory=dict)
    """For each layer, the sum of its rows' own squared errors, as shares of their lengths."""

    def stands_out(self, component: str) -> bool:
        """Whether a block's own error is far above the usual, as far as that is known. If not, it
        is only more sensitive than the others."""
        usual = np.median(list(self.errors.values()) or [0])
        return bool(self.errors.get(component, np.inf) >= _STANDS_OUT * usual)

    @staticmethod
    def empty(pair: Pair, sample: Sample) -> "Estimates":
        zeros = partial(np.zeros, len(sample.numbers))
        return Estimates(zeros(), {name: zeros() for name in (*pair.layers, pair.result)})


def by_patching(pair: Pair, sample: Sample) -> Estimates:
    """With no gradient, it takes a pass for each block: the reference's activations are put into
    the candidate, one more layer each time, and a block's share is the fall across it."""
    found = Estimates.empty(pair, sample)
    for batch in pair.batches(sample):
        ours, left = pair.run(REFERENCE, batch, pair.layers), []
        for count in range(len(pair.layers) + 1):
            patch = {layer: ours.layers[layer] for layer in pair.layers[:count]}
            left.append(pair.divergences(ours, pair.run(CANDIDATE, batch, (), patch), sample))
        found.whole += left[0]
        for name, (before, after) in zip(found.blocks, pairwise([*left, 0 * left[0]]), strict=True):
            found.blocks[name] += before - after
    return found


def by_gradients(pair: Pair, sample: Sample, guide: str) -> Estimates:
    """The `guide` is the model that gives the gradient. The divergence is symmetric to second
    order, so the candidate can do that where the reference is a record."""
    found, unpaired = Estimates.empty(pair, sample), set[str]()
    for batch in pair.batches(sample):
        passes = _GuidedPasses(pair, guide, batch, found)
        passes.find_errors()
        passes.go_backward()
        unpaired |= passes.unpaired
    found.matrices = {name: x for name, x in found.matrices.items() if name not in unpaired}
    return found


class _GuidedPasses:
    """On one batch: the other model once, and the guide once forward and once there and back."""

    def __init__(self, pair: Pair, guide: str, batch: Batch, found: Estimates) -> None:
        passes = pair.in_pytorch(guide)
        assert passes is not None
        self._pair, self._guide, self._passes = pair, guide, passes
        self._batch, self._found = batch, found
        self._other = pair.run(CANDIDATE if guide == REFERENCE else REFERENCE, batch, pair.layers)
        self._matrix_errors: list[dict[str, np.ndarray]] = []
        self._errors: dict[str, np.ndarray] = {}
        self.unpaired: set[str] = set()

    def find_errors(self) -> None:
        """The guide is run with the other's activations put in at every layer."""
        pair, other, found = self._pair, self._other, self._found
        own: dict[str, list[np.ndarray]] = defaultdict(list)
        waiting: list[str] = []

        def at_a_matrix(name: str, error: np.ndarray | None) -> None:
            if error is None:
                self.unpaired.add(name)
            else:
                self._matrix_errors[-1][name] = error
                waiting.append(name)

        def at_a_layer(layer: str, rows: np.ndarray) -> None:
            own[layer].append(rows)
            found.places |= {name: layer for name in waiting if name not in found.places}
            waiting.clear()

        @contextmanager
        def watching(call: Call) -> Iterator[None]:
            self._name_modules(call)
            self._matrix_errors.append({})
            if self._guide == REFERENCE and pair.matrices:
                with pair.substitutes.watching(pair.mask(call), at_a_matrix):
                    yield
            else:
                yield
            at_a_layer(pair.result, np.empty(0))

        forced = pair.run(self._guide, self._batch, (), other.layers, watching, at_a_layer)
        if forced.result.shape != other.result.shape:
            raise Undefined("the models' results do not line up")
        self._errors = {x: other.layers[x] - np.concatenate(own[x]) for x in pair.layers}
        self._errors[pair.result] = difference(forced.result, other.result)
        for layer in pair.layers:
            errors, lengths = (inner(x, x) for x in (self._errors[layer], other.layers[layer]))
            shares = errors[lengths > 0] / lengths[lengths > 0]
            found.errors[layer] = found.errors.get(layer, 0) + float(shares.sum())

    def _name_modules(self, call: Call) -> None:
        model = self._passes.subject.model
        backend: Any = model.backend
        for name in self._found.blocks.keys() - self._found.modules.keys():
            given = model.for_backend(call.batch, call.examples)
            self._found.modules[name] = backend.module_of(name, given) or ""

    def go_backward(self) -> None:
        model, theirs = self._passes.subject.model, self._other.result
        backend: Any = model.backend
        calls = zip(self._passes.calls(self._batch), self._matrix_errors, strict=True)

        def slope(call: Call, result: np.ndarray) -> np.ndarray:
            nonlocal theirs
            rows, examples = self._passes.result_rows(result, call)
            slopes, totals = self._pair.divergence.slope(rows, theirs[: len(rows)])
            theirs = theirs[len(rows) :]
            self._found.whole += self._by_example(examples, totals)
            self._add_to_block(self._pair.result, slopes, examples)
            return self._passes.spread(slopes, result, call)

        for call, matrix_errors in calls:
            given = model.for_backend(call.batch, call.examples)
            names = list(dict.fromkeys([*self._pair.layers, *matrix_errors]))
            gradients = backend.gradients(given, names, partial(slope, call), self._pair.result)
            if reason := next((x for x in gradients.values() if isinstance(x, Undefined)), None):
                raise reason
            for layer in self._pair.layers:
                self._add_to_block(layer, *self._passes.rows(layer, gradients[layer], call))
            for name, error in matrix_errors.items():
                self._add_to_matrix(name, gradients[name], error, call.piece.part.numbers)
            matrix_errors.clear()

    def _add_to_block(self, name: str, slopes: np.ndarray, examples: np.ndarray) -> None:
        errors, self._errors[name] = np.split(self._errors[name], [len(slopes)])
        self._found.blocks[name] += self._by_example(examples, inner(slopes, errors))

    def _add_to_matrix(
        self, name: str, slopes: np.ndarray, errors: np.ndarray, examples: np.ndarray
    ) -> None:
        if slopes.shape != errors.shape:
            self.unpaired.add(name)
            return
        if len(slopes) == len(examples):
            parts = inner(*(x.reshape(len(examples), -1) for x in (slopes, errors)))
        else:  # as for a table of positions, whose one result serves the whole batch
            parts = np.full(len(examples), np.vdot(slopes, errors) / len(examples))
        so_far = self._found.matrices.get(name, 0)
        self._found.matrices[name] = so_far + self._by_example(examples, parts)

    def _by_example(self, examples: np.ndarray, parts: np.ndarray) -> np.ndarray:
        return np.bincount(examples, parts, len(self._found.whole))
