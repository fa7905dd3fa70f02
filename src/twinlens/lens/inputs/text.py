"""Texts and chats as one model's tokens. Each is tokenised once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.batches import SCORED
from twinlens.lens.inputs import tokenising
from twinlens.lens.inputs.token_text import token_text
from twinlens.lens.io.chats import Chat, Completion, PartlyScored

_AT_ONCE = 1000
_CONTEXT_TOKENS = 14


class Tokens(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray | None = None
    """Of a pair, which of its two texts each token is from, if the tokeniser marks that."""
    assistant: np.ndarray | None = None
    """Of a chat, which tokens the assistant wrote; of a completion, those after its prompt."""


@dataclass(frozen=True, eq=False)
class TextEncoder:
    name: str
    tokenizer: Any
    chat_template: Any
    prefix: str
    limit: int
    """The most tokens of a text that it is given."""
    known: dict[str, Tokens] = field(default_factory=dict)
    """Of each text so far, with none cut off."""
    _shortened: dict[tuple[str, int], Tokens] = field(default_factory=dict)

    def whole(self, texts: Sequence[str]) -> list[Tokens]:
        new = [text for text in dict.fromkeys(texts) if text not in self.known]
        for start in range(0, len(new), _AT_ONCE):
            some = new[start : start + _AT_ONCE]
            self.known.update(zip(some, self._tokenised(some), strict=True))
        return [self.known[text] for text in texts]

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        """Up to the limit."""
        return [
            whole if len(whole.ids) <= self.limit else self._cut(text, whole)
            for text, whole in zip(texts, self.whole(texts), strict=True)
        ]

    def _cut(self, text: str, whole: Tokens) -> Tokens:
        """The tokeniser does it, since it knows which closing tokens must stay."""
        if whole.assistant is not None:
            return Tokens(whole.ids[: self.limit], None, whole.assistant[: self.limit])
        if (text, self.limit) not in self._shortened:
            (cut,) = self._tokenised([text], truncation=True, max_length=self.limit)
            self._shortened[text, self.limit] = cut
        return self._shortened[text, self.limit]

    def _tokenised(self, texts: Sequence[str], **options: Any) -> list[Tokens]:
        if isinstance(texts[0], PartlyScored):
            return [self._partly_scored(text) for text in texts]
        batch = tokenising.tokenised(self.tokenizer, self.prefix, texts, **options)
        segments = batch.get("token_type_ids") or [[]] * len(texts)
        return [
            Tokens(np.array(ids, np.int32), np.array(own, np.int32) if any(own) else None)
            for ids, own in zip(batch["input_ids"], segments, strict=True)
        ]

    def _partly_scored(self, text: str) -> Tokens:
        if self.prefix:
            raise InputError("A chat takes no prefix. Put it in the system message or the prompt.")
        if isinstance(text, Completion):
            ids, scored = tokenising.of_a_completion(self.tokenizer, text)
        else:
            assert isinstance(text, Chat)
            vocabulary = self.vocabulary if text.generated else {}
            ids, scored = tokenising.of_a_chat(self.tokenizer, self.chat_template, text, vocabulary)
        return Tokens(ids, None, scored)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def padded(self, texts: Sequence[str], pad_token: int, length: int) -> dict[str, np.ndarray]:
        """On the right, where it shifts no position; to at least this length."""
        tokens = self.tokens(texts)
        lengths = np.array([len(each.ids) for each in tokens])
        real = np.arange(max(length, lengths.max())) < lengths[:, None]

        def filled(rows: Sequence[np.ndarray], filler: int) -> np.ndarray:
            values = np.full(real.shape, filler, np.int64)
            values[real] = np.concatenate(rows)
            return values

        batch = {"input_ids": filled([each.ids for each in tokens], pad_token)}
        if any(each.segments is not None for each in tokens):
            segments = [0 * x.ids if x.segments is None else x.segments for x in tokens]
            batch["token_type_ids"] = filled(segments, 0)
        if marks := [each.assistant for each in tokens if each.assistant is not None]:
            batch[SCORED] = filled([np.append(x[1:], False) for x in marks], 0).astype(bool)
        return batch | {"attention_mask": real.astype(np.int64)}

    @cached_property
    def prefix_tokens(self) -> int:
        return len(self.tokenizer.tokenize(self.prefix.rstrip(" "))) if self.prefix else 0

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where in the text each of its tokens begins and ends, with none cut off."""
        return tokenising.spans(self.tokenizer, self.prefix, text, self.limit, self.name)

    def context(self, text: str, tokens: int) -> str:
        """The last words among so many tokens of a text."""
        end = self.prefix_tokens + tokens
        start = max(0, end - _CONTEXT_TOKENS)
        ids = self.tokens([text])[0].ids[start:end].tolist()
        return "…" * (start > 0) + token_text(self.tokenizer, ids)
