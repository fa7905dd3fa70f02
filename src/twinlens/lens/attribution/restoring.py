"""Confirming a share by experiment: restore that part of the candidate, and measure again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.attribution.pair import Pair
from twinlens.lens.attribution.passes import PassOutputs
from twinlens.lens.attribution.sample import Sample
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.row_index import Batch

_KEPT_BYTES = 3 * 10**8
"""The reference's activations on the sample are kept between experiments, up to this."""
_FAITHFUL = 2
"""The reference with the candidate's matrices may diverge at most so many times as far as it."""


class Experiments:
    """Each gives the share of the divergence that restoring some parts removes."""

    def __init__(self, pair: Pair, sample: Sample, paired: Collection[str]) -> None:
        """`paired` are the matrices that can be restored."""
        self._pair, self._sample, self._paired = pair, sample, paired
        self._batches = list(pair.batches(sample))
        self._outputs: dict[tuple[str, int], PassOutputs] = {}

    def _as_it_is(self, role: str, number: int) -> PassOutputs:
        if (role, number) in self._outputs:
            return self._outputs[role, number]
        seen = self._pair.run(role, self._batches[number], self._pair.layers)
        held = (
            x
            for each in (seen, *self._outputs.values())
            for x in (each.result, *each.layers.values())
        )
        if sum(x.nbytes for x in held) <= _KEPT_BYTES:
            self._outputs[role, number] = seen
        return seen

    def _divergence(self, changed: Callable[[int, Batch], PassOutputs]) -> float:
        """Of a changed candidate, which is given each batch and its number."""
        total = 0.0
        for number, batch in enumerate(self._batches):
            ours, theirs = self._as_it_is(REFERENCE, number), changed(number, batch)
            total += self._pair.divergences(ours, theirs, self._sample) @ self._sample.weights
        return total

    @cached_property
    def _whole(self) -> float:
        whole = self._divergence(lambda number, batch: self._as_it_is(CANDIDATE, number))
        if not 0 < whole < np.inf:
            raise Undefined("the examples that were searched show no difference")
        return whole

    # Blocks

    def blocks(self, names: Sequence[str]) -> float:
        """Each block gives what the reference's block makes of the candidate's activations."""
        pair = self._pair

        def restored(number: int, batch: Batch) -> PassOutputs:
            seen, patch = self._as_it_is(CANDIDATE, number), {}
            for name in (x for x in (*pair.layers, pair.result) if x in names):
                before = {x: seen.layers[x] for x in self._before(name)}
                if name == pair.result:
                    return pair.run(REFERENCE, batch, (), before)
                patch[name] = pair.run(REFERENCE, batch, [name], before).layers[name]
                seen = pair.run(CANDIDATE, batch, pair.layers if len(names) > 1 else (), patch)
            return seen

        return 1 - self._divergence(restored) / self._whole

    def patched(self, name: str) -> float:
        """Where only one model's activations can be changed: how much more divergence there is
        with a block's output than with its input. It is true of restoring that block only if there
        is little damage before it."""
        pair, before = self._pair, self._before(name)
        through = None if name == pair.result else [*before, name]

        def with_layers(host: str, donor: str, layers: Sequence[str]) -> float:
            def run(number: int, batch: Batch) -> PassOutputs:
                given = self._as_it_is(donor, number).layers
                return pair.run(host, batch, (), {layer: given[layer] for layer in layers})

            return self._divergence(run)

        try:
            after = 0 if through is None else with_layers(CANDIDATE, REFERENCE, through)
            return (with_layers(CANDIDATE, REFERENCE, before) - after) / self._whole
        except Undefined:
            so_far = self._whole if through is None else with_layers(REFERENCE, CANDIDATE, through)
            return (so_far - with_layers(REFERENCE, CANDIDATE, before)) / self._whole

    def _before(self, name: str) -> Sequence[str]:
        layers = self._pair.layers
        return layers[: layers.index(name)] if name in layers else layers

    # Matrices

    def matrices(self, errors: Mapping[str, float]) -> float:
        """With only so much left of each of these matrices' errors."""
        return (self._with_no_matrix_restored - self._with_errors(errors)) / self._whole

    def _with_errors(self, errors: Mapping[str, float]) -> float:
        every = dict.fromkeys(self._paired, 1.0) | dict(errors)
        return self._divergence(lambda number, batch: self._pair.with_matrices(batch, every))

    @cached_property
    def _with_no_matrix_restored(self) -> float:
        return self._whole if self._pair.in_pytorch(CANDIDATE) else self._with_errors({})

    def matrices_are_faithful(self) -> bool:
        """They are not if a converter has folded something into them, such as a scale."""
        return self._with_no_matrix_restored <= _FAITHFUL * self._whole
