"""One subject on a batch of the sample: its layers at every real position, and its result."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens import pooling
from twinlens.lens.backends.base import NEXT
from twinlens.lens.backends.batches import by_token, field_of
from twinlens.lens.components import LOGITS
from twinlens.lens.row_index import Batch
from twinlens.lens.sources.model_subject import Call, ModelSubject
from twinlens.lens.subjects import Patch, Subject

Around = Callable[[Call], AbstractContextManager[None]]
"""What is to hold while a model is run on a call."""
_ONE_VECTOR = ("mean", "first", "last")


class PassOutputs(NamedTuple):
    layers: dict[str, np.ndarray]
    """Rows × features, example after example."""
    result: np.ndarray
    """The rows that count towards the divergence."""
    examples: np.ndarray
    """For each of those, its example's place in the sample."""


@dataclass(frozen=True)
class Passes:
    """For a subject whose backend gives rows as it is, as a study's checkpoint does."""

    subject: Subject
    result: str

    def run(
        self, batch: Batch, layers: Sequence[str], patch: Mapping[str, np.ndarray] | None = None
    ) -> PassOutputs:
        """The `patch` has rows that go on in place of some layers' own."""
        given = Patch(patch, every_position=True) if patch else None
        found = self.subject.read(batch, [*layers, self.result], given)
        counted = slice(None) if batch.scored is None else batch.scored
        rows = found[self.result][counted]
        return PassOutputs({x: found[x] for x in layers}, rows, batch.example_numbers[counted])


@dataclass(frozen=True)
class ModelPasses(Passes):
    subject: ModelSubject
    skip_first: bool
    """Whether each example's first prediction is no part of the divergence."""
    most_tokens: int
    """A decoder is given only so many of each text."""

    def calls(self, batch: Batch) -> Iterator[Call]:
        for call in map(self.subject.masked, self.subject.calls(batch)):
            if self.is_cut(call):
                call = call._replace(batch=by_token(call.batch, lambda x: x[:, : self.most_tokens]))
            yield call

    def is_cut(self, call: Call) -> bool:
        ids, info = field_of(call.batch, "input_ids"), self.subject.info
        decodes = info.predicts == NEXT and info.takes == "keywords" and ids is not None
        fixed = info.text is not None and info.text.fixed_length
        return decodes and not fixed and ids.shape[1] > self.most_tokens

    def run(
        self,
        batch: Batch,
        layers: Sequence[str],
        patch: Mapping[str, np.ndarray] | None = None,
        around: Around = lambda call: nullcontext(),
        replaced: Callable[[str, np.ndarray], None] = lambda layer, rows: None,
    ) -> PassOutputs:
        """`replaced` is shown the rows that a patch writes over."""
        left, parts, results = dict(patch or {}), defaultdict(list), []

        def put_in(layer: str, call: Call, x: np.ndarray) -> np.ndarray:
            own, _ = self.rows(layer, x, call)
            rows, left[layer] = left[layer][: len(own)], left[layer][len(own) :]
            if rows.shape != own.shape:
                raise Undefined(f"the models hold {layer} in different shapes")
            replaced(layer, own)
            kept = self.subject.rule.kept(
                layer, self._arranged(layer, x, call), call.batch, every=True
            )
            return self._written(layer, x.copy(), call, kept, rows)

        for call in self.calls(batch):
            edit = {layer: partial(put_in, layer, call) for layer in left}
            with around(call):
                found = self.subject.model.run(
                    call.batch, call.examples, [*layers, self.result], edit
                )
            for layer in layers:
                parts[layer].append(self._real_rows(layer, found[layer], call)[0])
            results.append(self._result_rows(found[self.result], call))
        if unused := [layer for layer, rows in left.items() if len(rows)]:
            raise Undefined(f"the models hold {unused[0]} in different shapes")
        rows, examples = (
            x[0] if len(x) == 1 else np.concatenate(x) for x in zip(*results, strict=True)
        )
        return PassOutputs(
            {layer: np.concatenate(own) for layer, own in parts.items()}, rows, examples
        )

    # Between a model's own arrays and rows

    def rows(self, layer: str, x: np.ndarray, call: Call) -> tuple[np.ndarray, np.ndarray]:
        """From a layer as the model holds it: its real rows, and their examples."""
        return self._real_rows(layer, self._arranged(layer, x, call), call)

    def result_rows(self, x: np.ndarray, call: Call) -> tuple[np.ndarray, np.ndarray]:
        """Likewise, of the result."""
        return self._result_rows(self._arranged(self.result, x, call), call)

    def spread(self, slopes: np.ndarray, like: np.ndarray, call: Call) -> np.ndarray:
        """From a gradient at the result's rows to one at the array that the model holds."""
        weights = self._result_weights(self._arranged(self.result, like, call), call)
        if weights.dtype != bool:
            slopes = (weights[:, :, None] * slopes[:, None])[weights > 0]
        if self.result == LOGITS and (columns := self.subject.columns) is not None:
            every = np.zeros((len(slopes), self.subject.model.info.components[LOGITS].width))
            every[:, columns], slopes = slopes, every
        return self._written(self.result, np.zeros_like(like), call, weights > 0, slopes)

    def _arranged(self, name: str, x: np.ndarray, call: Call) -> np.ndarray:
        return self.subject.model.arranged(name, x, len(call.examples))

    def _real_rows(self, name: str, x: np.ndarray, call: Call) -> tuple[np.ndarray, np.ndarray]:
        kept = self.subject.rule.kept(name, x, call.batch, every=True)
        return pooling.by_position(x)[kept], call.piece.part.numbers[kept.nonzero()[0]]

    def _result_rows(self, x: np.ndarray, call: Call) -> tuple[np.ndarray, np.ndarray]:
        weights, numbers = self._result_weights(x, call), call.piece.part.numbers
        if weights.dtype != bool:
            real = np.where(weights[:, :, None] > 0, pooling.by_position(x), 0)
            return np.einsum("ep,epf->ef", weights, real), numbers
        rows, columns = pooling.by_position(x)[weights], self.subject.columns
        rows = rows[:, columns] if self.result == LOGITS and columns is not None else rows
        return rows, numbers[weights.nonzero()[0]]

    def _result_weights(self, x: np.ndarray, call: Call) -> np.ndarray:
        """Examples × positions: which are rows; or if they are pooled, the weight of each."""
        rule = self.subject.rule
        kept = rule.kept(self.result, x, call.batch)
        if x.ndim == 2:
            return kept
        if self.result == LOGITS or rule.pool not in _ONE_VECTOR:
            real = rule.kept(self.result, x, call.batch, every=True)
            return np.asarray(kept & (real.cumsum(axis=1) > 1)) if self.skip_first else kept
        counts, sizes = kept.cumsum(axis=1), kept.sum(axis=1, keepdims=True)
        if rule.pool != "mean":
            kept = kept & (counts == (1 if rule.pool == "first" else sizes))
        return np.asarray(kept / np.maximum(1, kept.sum(axis=1, keepdims=True)), x.dtype)

    def _written(
        self, name: str, x: np.ndarray, call: Call, places: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """x, with these rows written at these of its examples × positions."""
        view = pooling.by_position(self._arranged(name, x, call))
        if np.may_share_memory(view, x):
            view[places] = rows
        else:
            index = self._arranged(name, np.arange(x.size).reshape(x.shape), call)
            x.flat[pooling.by_position(index)[places]] = rows
        return x
