"""The two models, as attribution runs them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.attribution.divergence import Divergence
from twinlens.lens.attribution.passes import ModelPasses, Passes, PassOutputs
from twinlens.lens.attribution.sample import Sample
from twinlens.lens.backends.base import Differentiable
from twinlens.lens.backends.matrices import HoldingMatrices, Matrix
from twinlens.lens.check import CANDIDATE, REFERENCE
from twinlens.lens.row_index import Batch
from twinlens.lens.sources.model_subject import Call

if TYPE_CHECKING:
    from twinlens.lens.backends.pytorch.matrices import Substitutes


@dataclass(frozen=True)
class Pair:
    passes: Mapping[str, Passes]
    layers: Sequence[str]
    """Those that both have before their result, in forward order."""
    divergence: Divergence
    take: Callable[[np.ndarray], Iterator[Batch]]
    make_room: Callable[[Collection[str]], None]
    fit_together: bool
    """Whether both models' weights may be in memory at once."""

    @property
    def result(self) -> str:
        return self.passes[REFERENCE].result

    def batches(self, sample: Sample) -> Iterator[Batch]:
        return self.take(sample.numbers)

    def run(
        self, role: str, batch: Batch, layers: Sequence[str] = (), *more: Any, **named: Any
    ) -> PassOutputs:
        """As `Passes.run`, for the reference or the candidate."""
        self.make_room([role])
        return self.passes[role].run(batch, layers, *more, **named)

    def divergences(self, ours: PassOutputs, theirs: PassOutputs, sample: Sample) -> np.ndarray:
        """For each example of the sample. Those that are not in this batch have 0."""
        if ours.result.shape != theirs.result.shape:
            raise Undefined("the models' results do not line up")
        rows = self.divergence.of_rows(ours.result, theirs.result)
        return np.bincount(ours.examples, rows, len(sample.numbers))

    def in_pytorch(self, role: str) -> ModelPasses | None:
        passes = self.passes[role]
        has_gradients = isinstance(passes.subject.backend, Differentiable)
        return passes if has_gradients and isinstance(passes, ModelPasses) else None

    # Their matrices

    def _module(self, role: str) -> Any:
        backend: Any = self.passes[role].subject.backend
        return backend.module

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        """The candidate's, by the paths of the reference's modules."""
        backend = self.passes[CANDIDATE].subject.backend
        if not (self.in_pytorch(REFERENCE) and isinstance(backend, HoldingMatrices)):
            return {}
        if self.in_pytorch(CANDIDATE) and not self.fit_together:
            return {}
        from twinlens.lens.backends.pytorch.matrices import originals_of

        return backend.matrices(originals_of(self._module(REFERENCE)))

    @cached_property
    def substitutes(self) -> "Substitutes":
        """The candidate's matrices, to be put into the reference."""
        from twinlens.lens.backends.pytorch.matrices import Substitutes

        return Substitutes(self._module(REFERENCE), self.matrices)

    def mask(self, call: Call) -> np.ndarray | None:
        reference = self.in_pytorch(REFERENCE)
        assert reference is not None
        return reference.subject.model.encoder.mask(call.batch)

    def with_matrices(self, batch: Batch, errors: Mapping[str, float]) -> PassOutputs:
        """The candidate, with only so much left of each of these matrices' errors. One that is not
        in PyTorch cannot be changed, so the reference stands in for it, with its matrices."""
        role, substitutes, shares = REFERENCE, self.substitutes, errors
        if self.in_pytorch(CANDIDATE):
            role, substitutes = CANDIDATE, self._originals
            shares = {self.matrices[name].name: 1 - error for name, error in errors.items()}

        def around(call: Call) -> AbstractContextManager[None]:
            return substitutes.mixing(self.mask(call), shares)

        return self.run(role, batch, around=around)

    @cached_property
    def _originals(self) -> "Substitutes":
        """The reference's matrices, to be put into the candidate."""
        from twinlens.lens.backends.pytorch.matrices import Substitutes, originals_of, versions_in

        ours = versions_in(self._module(REFERENCE), originals_of(self._module(REFERENCE)))
        by_their_paths = {matrix.name: ours[name] for name, matrix in self.matrices.items()}
        return Substitutes(self._module(CANDIDATE), by_their_paths)
