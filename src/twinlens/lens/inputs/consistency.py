"""Running one model on a few examples in the ways that a server would, beside each example alone.

Scores are always of an example as the model gives it alone. These trials show what that would hide.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from twinlens.errors import first_line
from twinlens.lens import pooling
from twinlens.lens.backends.base import NEXT, Decoding, release
from twinlens.lens.backends.batches import (
    REAL,
    by_token,
    field_of,
    rows_of,
    shortened,
    size_of,
    unpadded,
    without_marks,
)
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.models import Model
from twinlens.lens.io.numbers import to_numpy
from twinlens.support.memory import is_out_of_memory

PADDED_RIGHT, PADDED_LEFT, BATCHED, LONGER, DECODED = "right", "left", "batch", "long", "cache"
AS_TOKENISED = "own"
"""The kinds of trial. A record stores these names."""
_EXAMPLES = 3
_TOKENS = 24
_LONG_TOKENS = 72
_DECODED_TOKENS = 4
_SMALL_SCORE = 0.1
"""A classifier that is undecided has scores near 0, which are no measure of a change in them."""


class Trial(NamedTuple):
    change: float = 0
    """How far the result moved from that of the example alone, as a share of its size."""
    failure: str = ""
    """On what it raised an error, and which."""
    obstacle: str = ""
    """Why it could not be tried."""
    ignores_mask: bool = False
    """Whether a padded batch gives the same with no mask at all. Of a candidate, that is asked only
    if padding moved its result. A causal model rightly ignores a mask on the right."""
    ran_only: bool = False
    """Whether there was nothing to hold the result against."""


Trials = Mapping[str, Trial]
"""Those that apply to a model, by kind."""


@runtime_checkable
class TriedEarlier(Protocol):
    def trials(self) -> Trials:
        """Of a backend that can no longer be run on anything new."""


def tried(model: Model, *, as_reference: bool) -> Trials:
    if isinstance(model.backend, TriedEarlier):
        return model.backend.trials()
    if model.info.random:
        return {BATCHED: Trial(obstacle="the model is random")}
    trials = _Trials(model, as_reference).all()
    release(model.backend)
    return trials


class _Failure(Exception):
    """The model raised an error on a batch."""


class _Trials:
    def __init__(self, model: Model, as_reference: bool) -> None:
        self._model, self._as_reference = model, as_reference
        has_outputs = LOGITS in model.info.components and not model.info.output_fault
        self._result = LOGITS if has_outputs or not model.layers else model.layers[-1]
        first = without_marks(model.first)
        self._few = rows_of(first, np.arange(_EXAMPLES) % size_of(first))
        self._mask = model.encoder.mask(self._few)
        if self._mask is not None:  # the shortest comes first, and is the one that is followed
            order = self._mask.sum(axis=1).argsort(kind="stable")
            self._few, self._mask = rows_of(self._few, order), self._mask[order]
        self._on_tokens = model.info.takes == "keywords" and model.info.text is not None
        self._on_tokens = self._on_tokens and field_of(self._few, "input_ids") is not None
        self._decoder = self._on_tokens and model.info.predicts == NEXT
        self._alone: dict[int, np.ndarray] = {}

    def all(self) -> Trials:
        info = self._model.info
        steps: dict[str, Callable[[], Trial | None]] = {BATCHED: self._batched}
        fixed_length = info.text.fixed_length if info.text else None
        if self._on_tokens and not fixed_length:
            self._cut_to_unequal_lengths()
            steps |= {PADDED_RIGHT: self._padded, LONGER: self._longer}
            steps[AS_TOKENISED] = self._padded_by_its_tokenizer
            if self._decoder:
                steps |= {PADDED_LEFT: self._padded_on_the_left, DECODED: self._decoded}
        elif self._mask is not None and not self._mask.all():
            if fixed_length or info.needs_padding:
                self._mask = None  # so that every example keeps its padding
                steps[PADDED_RIGHT] = partial(Trial, obstacle="it takes only padded examples")
            else:
                steps[PADDED_RIGHT] = self._padded
        if info.padding == "never":
            steps = {kind: step for kind, step in steps.items() if kind == DECODED}
        trials = {kind: _attempt(step) for kind, step in steps.items()}
        return {kind: trial for kind, trial in trials.items() if trial is not None}

    def _cut_to_unequal_lengths(self) -> None:
        """The first example gets half the length of the longest, so that it has padding."""
        batch = {key: _as_array(value) for key, value in shortened(self._few, _TOKENS).items()}
        mask = self._model.encoder.mask(batch)
        real = np.ones(batch["input_ids"].shape, bool) if mask is None else mask
        longest = min(_TOKENS, int(real.sum(axis=1).max()))
        batch = by_token(batch, lambda x: x[:, :longest])
        real = real[:, :longest].copy()
        real[0, (longest + 1) // 2 :] = False
        form = self._model.info.text
        assert form is not None
        batch["input_ids"] = np.where(real, batch["input_ids"], form.pad_token or 0)
        self._few, self._mask = batch | {"attention_mask": real.astype(np.int64)}, real

    # Running it

    def _run(self, batch: Any) -> list[np.ndarray]:
        """Each example's result, as real positions × features."""
        model, count = self._model, size_of(batch)
        try:
            found = model.backend.run(
                model.for_backend(batch, np.arange(count)), [self._result], None
            )
            x = model.arranged(self._result, found[self._result], count)
        except Exception as error:  # a model may raise anything
            if is_out_of_memory(error):
                raise
            length = model.encoder.length(batch)
            size = f"{count} × {length} tokens" if self._on_tokens else f"a batch of {count}"
            raise _Failure(f"on {size}: {first_line(error)}") from error
        real = model.encoder.real(batch, self._result, x.shape[1]) if x.ndim == 3 else None
        rows = pooling.by_position(x) if x.ndim > 1 else x[:, None, None]
        return [own if real is None else own[real[n]] for n, own in enumerate(rows)]

    def _example(self, number: int) -> Any:
        one = rows_of(self._few, [number])
        return one if self._mask is None else unpadded(one, self._mask[[number]])

    def _result_alone(self, number: int) -> np.ndarray:
        if number not in self._alone:
            (self._alone[number],) = self._run(self._example(number))
        return self._alone[number]

    def _change(self, found: np.ndarray, alone: np.ndarray) -> Trial:
        if found.shape != alone.shape:
            return Trial(math.inf)
        if found.dtype.kind != "f":  # predicted classes
            return Trial(float((found != alone).any()))
        finite = np.isfinite(alone)
        if not np.isfinite(found[finite]).all():
            return Trial(math.inf)
        found, alone = (np.where(finite, x, 0).astype(np.float64) for x in (found, alone))
        gaps, info = found - alone, self._model.info
        are_scores = self._result == LOGITS and info.outputs == "scores"
        if are_scores and info.predicts:  # to add one number to every logit changes nothing
            gaps, alone = (x - x.mean(axis=1, keepdims=True) for x in (gaps, alone))
        size = max(np.sqrt(np.square(alone).mean()), _SMALL_SCORE if are_scores else 1e-30)
        return Trial(float(np.sqrt(np.square(gaps).mean()) / size))

    # The trials

    def _batched(self) -> Trial | None:
        """With no padding: the others are cut to the length of the first example."""
        batch = self._few
        if self._mask is not None:
            whole = np.flatnonzero((self._mask >= self._mask[0]).all(axis=1))
            batch = unpadded(
                rows_of(batch, np.resize(whole, _EXAMPLES)), self._mask[[0] * _EXAMPLES]
            )
        alone, found = self._result_alone(0), self._run(batch)[0]
        if self._model.info.pads_unseen and len(found) != len(alone):
            return Trial(obstacle="it pads texts itself, with no mask to show where")
        return self._change(found, alone)

    def _padded(self) -> Trial | None:
        assert self._mask is not None
        if self._mask.all():
            return None
        return self._with_padding(self._few)

    def _with_padding(self, batch: Any) -> Trial:
        alone, found = self._result_alone(0), self._run(batch)[0]
        trial = self._change(found[: len(alone)], alone)
        tolerance = self._model.info.tolerance
        if not self._on_tokens or (trial.change <= tolerance and not self._as_reference):
            return trial
        # A quantised model's rounding can hide a leak, but not that its mask makes no difference.
        everywhere = self._run(batch | {"attention_mask": 0 * batch["attention_mask"] + 1})[0]
        real = batch["attention_mask"][0] != 0
        unmasked = everywhere[real] if len(everywhere) == len(real) else everywhere
        effect = self._change(unmasked, found).change
        return trial._replace(ignores_mask=effect <= (tolerance if self._as_reference else 0))

    def _padded_on_the_left(self) -> Trial | None:
        """With the positions that `generate` gives: each example's count from its first token."""
        assert self._mask is not None
        if self._mask.all():
            return None
        if self._model.info.padding == "unmasked":
            return Trial(obstacle="it has no input for a mask")
        return self._with_padding(self._on_the_left(self._few))

    def _on_the_left(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        order = batch["attention_mask"].argsort(axis=1, kind="stable")
        moved = by_token(batch, lambda x: np.take_along_axis(x, order, axis=1))
        if self._decoder:
            moved["position_ids"] = np.maximum(moved["attention_mask"].cumsum(axis=1) - 1, 0)
        return moved

    def _padded_by_its_tokenizer(self) -> Trial | None:
        """If that pads with another token or on another side than the other trials, or gives no
        mask. A sequence classifier finds its last token by the padding that its config names."""
        tokenizer, info = self._model.encoder.supplies.own_tokenizer, self._model.info
        assert self._mask is not None
        assert info.text is not None
        if tokenizer is None or tokenizer.pad_token_id is None or self._mask.all():
            return None
        on_the_left = getattr(tokenizer, "padding_side", "") == "left" and not self._decoder
        unmasked = "attention_mask" not in tokenizer.model_input_names and not self._decoder
        other_token = tokenizer.pad_token_id != (info.text.pad_token or 0) and not info.predicts
        if not (on_the_left or unmasked or other_token):
            return None
        ids = np.where(self._mask, self._few["input_ids"], tokenizer.pad_token_id)
        batch = self._few | {"input_ids": ids}
        batch = self._on_the_left(batch) if on_the_left else batch
        if unmasked:
            batch[REAL] = batch.pop("attention_mask")
        return self._change(self._run(batch)[0], self._result_alone(0))

    def _longer(self) -> Trial:
        """A decoder's result for a text's start does not depend on what follows."""
        form, one = self._model.info.text, self._example(0)
        assert form is not None
        own = one["input_ids"].shape[1]
        places = np.arange(max(own, min(_LONG_TOKENS, form.max_tokens - form.virtual_tokens))) % own
        longer = by_token(one, lambda x: x[:, places])
        longer.pop("position_ids", None)
        (found,) = self._run(longer)
        if self._decoder and self._result == LOGITS:
            alone = self._result_alone(0)
            return self._change(found[: len(alone)], alone)
        finite = np.isfinite(found).all() or not np.isfinite(self._result_alone(0)).all()
        return Trial(0 if finite else math.inf, ran_only=True)

    def _decoded(self) -> Trial | None:
        backend = self._model.backend
        assert self._mask is not None
        longest = int(self._mask.sum(axis=1).argmax())
        ids = self._example(longest)["input_ids"][0]
        steps = min(_DECODED_TOKENS, len(ids) // 2)
        if not (isinstance(backend, Decoding) and steps and self._result == LOGITS):
            return None
        try:
            found = backend.decode(ids, len(ids) - steps)
        except Exception as error:  # a model may raise anything
            if is_out_of_memory(error):
                raise
            raise _Failure(f"after {len(ids) - steps} tokens: {first_line(error)}") from error
        if found is None:
            return Trial(obstacle="it has no cache")
        return self._change(found, self._result_alone(longest)[-steps:])


def _attempt(step: Callable[[], Trial | None]) -> Trial | None:
    try:
        return step()
    except _Failure as failure:
        return Trial(failure=str(failure))


def _as_array(value: Any) -> Any:
    return to_numpy(value, "A batch") if getattr(value, "ndim", 0) == 2 else value
