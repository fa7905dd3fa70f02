"""A model that reads texts and chats through a Hugging Face tokeniser, whatever runs it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.models import tokenising
from twinlens.lens.sources.models.batches import ASKED, SCORED, TARGETS, field_of
from twinlens.lens.sources.models.model import MASKED, NEXT, Model
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.subjects import NO_LABEL

NO_LIMIT = 10**6
"""Of tokens. A tokeniser without a limit gives a huge number for it."""
_CONTEXT_TOKENS = 14


class TextModel(Model):
    @cached_property
    def own_tokenizer(self) -> Any:
        """The one that it was given, or saved with. If it has none, an `InputError`."""
        raise NotImplementedError

    @cached_property
    def tokenizer(self) -> Any:
        return self.own_tokenizer

    def _others_tokenizers(self) -> dict[str, Any]:
        found = {}
        for other in self.others:
            with suppress(InputError):
                if isinstance(other, TextModel):
                    found[other.name] = other.own_tokenizer
        return found

    def _borrowed_tokenizer(self) -> Any:
        for name, tokenizer in self._others_tokenizers().items():
            self.notes.said.append(f"with the tokeniser of {name}")
            return tokenizer
        raise InputError(
            f"{self.name} has no tokeniser, and nor has another subject. Save one beside it, or "
            "pass tokenizer= to twinlens.subject."
        )

    @cached_property
    def chat_template(self) -> Any:
        """A base model has none, and takes that of the model that it is compared with."""
        if self.tokenizer.chat_template:
            return self.tokenizer.get_chat_template()
        for name, tokenizer in self._others_tokenizers().items():
            if tokenizer.chat_template:
                self.notes.said.append(f"any chats by the template of {name}")
                return tokenizer.get_chat_template()
        raise InputError(
            f"{self.name} has no chat template, and nor has another subject. Give plain texts, or "
            "set its tokeniser's chat_template."
        )

    @cached_property
    def prefix_tokens(self) -> int:  # type: ignore[override]
        prefixed = self.reads_text and self.prefix
        return len(self.tokenizer.tokenize(self.prefix.rstrip(" "))) if prefixed else 0

    def tokens(self, texts: Sequence[str], *, cut: bool = True) -> list[list[int]]:
        return list(self._tokenised(texts, cut=cut)["input_ids"])

    def written(self, chat: Chat) -> np.ndarray:
        ids, written = (each[: self.max_tokens] for each in self._of_a_chat(chat))
        return np.asarray(ids[written])

    def _tokenised(self, texts: Sequence[str], *, cut: bool = True) -> Any:
        if not isinstance(texts[0], Chat):
            limit = {"truncation": True, "max_length": self.max_tokens} if cut else {}
            return tokenising.tokenised(self.tokenizer, self.prefix, texts, **limit)
        kept = slice(self.max_tokens if cut else None)
        chats = [self._of_a_chat(chat) for chat in texts]
        return {
            "input_ids": [ids[kept] for ids, _ in chats],
            SCORED: [np.append(written[kept][1:], False) for _, written in chats],
        }

    @cached_property
    def _chats(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {}

    def _of_a_chat(self, chat: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.prefix:
            raise InputError("A chat takes no prefix. Begin it with a system message.")
        if chat not in self._chats:
            self._chats[chat] = tokenising.of_a_chat(self.tokenizer, self.chat_template, chat)
        return self._chats[chat]

    def spans(self, text: str) -> list[tuple[int, int]]:
        return tokenising.spans(self.tokenizer, self.prefix, text, self.max_tokens, self.name)

    @cached_property
    def vocabulary(self) -> int | None:  # type: ignore[override]
        with suppress(InputError):  # given batches of ids, a model needs no tokeniser
            return len(self.tokenizer) if self.predicts else None
        return None

    def masked(self, batch: Any, skipped: int, seed: int) -> Any:
        can = "input_ids" in batch and self.vocabulary and self.tokenizer.mask_token_id is not None
        if ASKED in batch or not can:
            return batch
        ids, mask = batch["input_ids"], self.mask(batch)
        return batch | tokenising.masked(ids, mask, skipped, self.tokenizer, seed)

    def _with_labels(self, batch: dict[str, Any], given: Any) -> dict[str, Any]:
        """Labels for each token say which predictions count, as they do for a model's loss."""
        labels, ids = to_numpy(given, "labels"), to_numpy(batch.get("input_ids", ()), "input_ids")
        if self.predicts not in (MASKED, NEXT) or labels.shape != ids.shape:
            return batch
        counts = labels != NO_LABEL
        ignored = (to_numpy(batch.get("attention_mask", 1), "The mask") != 0) & ~counts
        if self.predicts == MASKED:
            return batch | {TARGETS: labels, ASKED: counts} if ignored.any() else batch
        if (labels == ids)[counts].all():  # transformers moves them back a step itself
            labels, ignored = _one_step_on(labels), ignored[:, 1:]
        return batch | {TARGETS: labels} | ({SCORED: labels != NO_LABEL} if ignored.any() else {})

    def targets(self, batch: Any) -> np.ndarray | None:
        if (given := field_of(batch, TARGETS)) is not None:
            return to_numpy(given, "labels")
        if not self.predicts or field_of(batch, "input_ids") is None:
            return None
        ids, mask = to_numpy(batch["input_ids"], "input_ids").astype(np.int64), self.mask(batch)
        if self.predicts == NEXT:
            return _one_step_on(ids if mask is None else np.where(mask, ids, NO_LABEL))
        hidden = self.tokenizer.mask_token_id if self.vocabulary else None
        return np.where(ids == hidden, NO_LABEL, ids)

    @property
    def start_tokens(self) -> set[int]:
        return set(self.tokenizer.all_special_ids) if self.vocabulary else set()

    def lacks_start_token(self, batch: Any) -> bool:
        ids = field_of(batch, "input_ids")
        if self.predicts != NEXT or ids is None or self.prefix or self.virtual_tokens:
            return False
        ids, mask = to_numpy(ids, "input_ids"), self.mask(batch)
        firsts = ids[np.arange(len(ids)), 0 if mask is None else mask.argmax(axis=1)]
        return not set(firsts.tolist()) <= self.start_tokens

    def decoded(self, token: int) -> str:
        text = str(self.tokenizer.decode([token]))
        return text if text.strip() else text.replace(" ", "␣").replace("\n", "↵")

    def context(self, text: str, position: int) -> str:
        end = self.prefix_tokens + position + (self.predicts == NEXT)
        start = max(0, end - _CONTEXT_TOKENS)
        return "…" * (start > 0) + str(self.tokenizer.decode(self.tokens([text])[0][start:end]))


def _one_step_on(ids: np.ndarray) -> np.ndarray:
    return np.pad(ids[:, 1:], [(0, 0), (0, 1)], constant_values=NO_LABEL)
