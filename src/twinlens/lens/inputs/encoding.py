"""What one model is given for some examples, and what a language model is to predict of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.backends.base import (
    DECODED,
    MASKED,
    NEXT,
    Backend,
    ModelInfo,
    PreparingTexts,
    TextFormat,
    Tokenised,
)
from twinlens.lens.backends.batches import (
    ASKED,
    DECODER_TARGETS,
    REAL,
    SCORED,
    TARGETS,
    inputs_of,
    is_raw,
    is_texts,
    targets_of,
)
from twinlens.lens.backends.padding import length_of, mask_of, real_positions
from twinlens.lens.components import NO_LABEL
from twinlens.lens.inputs import tokenising
from twinlens.lens.inputs.lending import Supplies
from twinlens.lens.inputs.text import TextEncoder
from twinlens.lens.io.images import open_image
from twinlens.lens.io.numbers import to_numpy


@dataclass(frozen=True, eq=False)
class Encoder:
    name: str
    backend: Backend
    supplies: Supplies
    text: TextEncoder | None
    """If it has a tokeniser."""

    @staticmethod
    def of(name: str, backend: Backend, supplies: Supplies, prefix: str | None) -> "Encoder":
        form, tokenizer = supplies.info.text, supplies.tokenizer
        if form is None or tokenizer is None:
            return Encoder(name, backend, supplies, None)
        limit = int(min(tokenizer.model_max_length, form.max_tokens))
        prefix = form.default_prefix if prefix is None else prefix
        text = TextEncoder(name, tokenizer, supplies.chat_template, prefix, limit)
        if isinstance(backend, Tokenised):
            text.known.update(backend.tokens())
        return Encoder(name, backend, supplies, text)

    def sharing_tokens(self, other: "Encoder") -> "Encoder":
        """If it reads texts just as the other does, each is tokenised once for both."""
        own, theirs = self.text, other.text
        if own is None or theirs is None or own.tokenizer is not theirs.tokenizer:
            return self
        alike = (own.chat_template, own.prefix) == (theirs.chat_template, theirs.prefix)
        if not alike or isinstance(self.backend, Tokenised):
            return self
        return replace(self, text=replace(own, known=theirs.known))

    @property
    def info(self) -> ModelInfo:
        return self.supplies.info

    @property
    def tokenises(self) -> bool:
        return self.text is not None and self.info.takes == "keywords"

    @cached_property
    def vocabulary(self) -> int | None:
        """How many of a language model's classes are tokens. It may have spare ones after them."""
        return len(self.text.tokenizer) if self.text and self.info.predicts else None

    def mask(self, batch: Any, component: str = "") -> np.ndarray | None:
        return mask_of(batch, self.supplies.mask, component)

    def length(self, batch: Any, component: str = "") -> int | None:
        return length_of(batch, self.supplies.mask, component)

    def real(self, batch: Any, component: str, positions: int) -> np.ndarray | None:
        virtual = self.info.text.virtual_tokens if self.info.text else 0
        return real_positions(batch, self.supplies.mask, component, positions, virtual)

    def encode(self, content: Any) -> Any:
        """The batch for these examples, with marks of the positions that count among its keys."""
        if self.info.takes == "anything":
            return content
        given, targets = inputs_of(content), targets_of(content)
        if self.info.takes == "tensors":
            if is_raw(given):
                raise InputError(
                    f"{self.name} takes tensors. Give batches of them, or pass forward=."
                )
            if isinstance(content, pd.DataFrame):
                raise InputError(f"{self.name} takes tensors. Pass the data frame's .to_numpy().")
            return content
        if hasattr(given, "iloc") and self.info.text:
            raise InputError("The inputs are a data frame. Pass its column of texts.")
        if is_texts(targets) and any(" " in text for text in targets):
            raise InputError(
                "A batch has two columns of texts, and the second may be labels. Give pairs as a "
                "list of tuples, or labels as numbers."
            )
        if is_raw(given):
            return self._texts(given) if is_texts(given) else self._images(given)
        return self._tensors(given, targets)

    def _texts(self, texts: Sequence[str]) -> dict[str, Any]:
        form, text = self.info.text, self.text
        if form is None or text is None:
            raise InputError(
                f"{self.name} does not read text. Give it images, or batches of tensors."
            )
        if isinstance(self.backend, PreparingTexts) and (
            own := self.backend.prepare(texts, text.prefix, text.limit)
        ):
            return own
        pad_token = text.tokenizer.pad_token_id or 0 if form.pad_token is None else form.pad_token
        batch = text.padded(texts, pad_token, form.fixed_length or 1)
        unmasked = "attention_mask" not in text.tokenizer.model_input_names
        if form.fixed_length and unmasked and not self.info.exported:  # as SigLIP was trained
            batch[REAL] = batch.pop("attention_mask")
        return batch

    def _images(self, images: Sequence[Any]) -> dict[str, Any]:
        if self.supplies.image_processor is None:
            raise InputError(f"{self.name} does not read images. Give it a file of text.")
        pictures = list(map(open_image, images))
        return dict(self.supplies.image_processor(pictures, return_tensors="pt"))

    def _tensors(self, given: Any, targets: Any) -> dict[str, Any]:
        info, form = self.info, self.info.text or TextFormat()
        pictures = getattr(given, "ndim", 0) == 4 and info.reads_images and not info.exported
        key = "pixel_values" if pictures else info.main_input
        batch = dict(given) if isinstance(given, Mapping) else {key: given}
        if "pixel_mask" in batch and not batch["pixel_mask"].all():
            raise InputError(
                f"The images given to {self.name} are padded, and their padding would count. Give "
                "them as pictures or files, or one to a batch."
            )
        if form.virtual_tokens and "input_ids" in batch:
            batch.setdefault("attention_mask", np.ones(batch["input_ids"].shape, np.int64))
        if getattr(targets, "ndim", 0) == 2:
            batch |= self._marks_of_labels(batch, to_numpy(targets, "labels"))
        padded = "input_ids" in batch and "attention_mask" in batch and not form.fixed_length
        return _with_padding_last(batch) if padded else batch

    def _marks_of_labels(self, batch: Mapping[str, Any], labels: np.ndarray) -> dict[str, Any]:
        """Labels for each token say which predictions count, as they do for a model's loss."""
        predicts = self.info.predicts
        if predicts == DECODED:
            padding = self.info.text.declared_padding if self.info.text else None
            return {DECODER_TARGETS: np.where(labels == padding, NO_LABEL, labels)}
        ids = to_numpy(batch.get("input_ids", ()), "input_ids")
        if predicts is None or labels.shape != ids.shape:
            return {}
        counts = labels != NO_LABEL
        ignored = (to_numpy(batch.get("attention_mask", 1), "The mask") != 0) & ~counts
        if predicts == MASKED:
            return {TARGETS: labels, ASKED: counts} if ignored.any() else {}
        if (labels == ids)[counts].all():  # transformers moves them back a step itself
            labels, ignored = _one_step_on(labels), ignored[:, 1:]
        return {TARGETS: labels} | ({SCORED: labels != NO_LABEL} if ignored.any() else {})

    def targets(self, batch: Any) -> np.ndarray | None:
        """Examples × positions: the token that a language model should give, or `NO_LABEL`."""
        if self.info.takes != "keywords":
            return None
        for key in (DECODER_TARGETS, TARGETS):
            if key in batch:
                return to_numpy(batch[key], "labels")
        if not self.info.predicts or "input_ids" not in batch or "decoder_input_ids" in batch:
            return None
        ids, mask = to_numpy(batch["input_ids"], "input_ids").astype(np.int64), self.mask(batch)
        if self.info.predicts == NEXT:
            return _one_step_on(ids if mask is None else np.where(mask, ids, NO_LABEL))
        hidden = self.text.tokenizer.mask_token_id if self.text else None
        return np.where(ids == hidden, NO_LABEL, ids)

    def masked(self, batch: Any, skipped: int, seed: int) -> Any:
        """With some tokens after the first `skipped` masked and marked `ASKED`, if it can be."""
        if ASKED in batch or "input_ids" not in batch or self.text is None:
            return batch
        if (tokenizer := self.text.tokenizer).mask_token_id is None:
            return batch
        mask = self.mask(batch)
        return batch | tokenising.masked(batch["input_ids"], mask, skipped, tokenizer, seed)


def _one_step_on(ids: np.ndarray) -> np.ndarray:
    return np.pad(ids[:, 1:], [(0, 0), (0, 1)], constant_values=NO_LABEL)


def _with_padding_last(batch: dict[str, Any]) -> dict[str, Any]:
    padding = to_numpy(batch["attention_mask"], "The mask") == 0
    order = padding.argsort(axis=1, kind="stable")
    return batch | {
        key: np.take_along_axis(to_numpy(value, key), order, axis=1)
        for key, value in batch.items()
        if tuple(getattr(value, "shape", ())) == padding.shape and "decoder" not in key
    }
