"""What a Hugging Face tokeniser makes of texts and chats: their tokens, and masks among them."""

import zlib
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from twinlens.errors import InputError, first_line
from twinlens.lens.backends.batches import ASKED, TextPair
from twinlens.lens.io.chats import Chat, Messages
from twinlens.lens.io.numbers import to_numpy
from twinlens.support.randomness import stream

MASKED_SHARE = 0.15
_MARKS = str.maketrans("Ġ▁Ċ", "␣␣↵")
_STAND_IN = "\ue000"  # a character that is for private use


def names(tokenizer: Any, size: int) -> list[str]:
    known = {number: name.translate(_MARKS) for name, number in tokenizer.get_vocab().items()}
    return [known.get(number) or f"token {number}" for number in range(size)]


def tokenised(tokenizer: Any, prefix: str, texts: Sequence[str], **options: Any) -> Any:
    """A start or end token that a text has already is not added again."""
    pairs = [text for text in texts if isinstance(text, TextPair)]
    firsts = [prefix + text for text in ([pair.first for pair in pairs] or texts)]
    seconds = [pair.second for pair in pairs] or None
    found = tokenizer(firsts, seconds, return_special_tokens_mask=True, verbose=False, **options)
    columns = list(found.values())
    for row, (ids, added) in enumerate(
        zip(found["input_ids"], found["special_tokens_mask"], strict=True)
    ):
        for edge, inner in ((0, 1), (-1, -2)):
            if len(ids) > 1 and ids[edge] == ids[inner] and added[edge] and not added[inner]:
                for column in columns:
                    del column[row][inner]
    return found


def rendered(tokenizer: Any, template: Any, messages: Messages, *, prompt: bool = False) -> str:
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=prompt
            )
        )
    except jinja2.TemplateError as error:
        raise InputError(
            f"The chat template refuses the chat that begins {messages[0]['content'][:40]!r}: "
            f"{first_line(error)}. Correct that chat."
        ) from None


def of_a_chat(tokenizer: Any, template: Any, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and which of them the assistant wrote, with those that end its turns.

    Few templates mark the assistant's text, so it is found by what changes when it is replaced.
    """
    text = rendered(tokenizer, template, chat.messages)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, ends) = np.array(found["input_ids"]), np.array(found["offset_mapping"]).T
    written = np.zeros(len(ids), bool)
    for turn, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        messages = [*chat.messages[:turn], message | {"content": _STAND_IN}]
        other = rendered(tokenizer, template, [*messages, *chat.messages[turn + 1 :]])
        start = _alike_for(text, other)
        end = len(text) - _alike_for(text[start:][::-1], other[start:][::-1])
        written |= (ends > start) & (starts < end)
        closing = np.flatnonzero(starts >= end)[:1]
        if not (chat.unfinished and turn == len(chat.messages) - 1):
            written[closing] |= np.isin(ids[closing], list(tokenizer.added_tokens_decoder))
    return ids, written


def _alike_for(a: str, b: str) -> int:
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def spans(tokenizer: Any, prefix: str, text: str, limit: int, whose: str) -> list[tuple[int, int]]:
    if tokenizer.is_fast and not isinstance(text, TextPair | Chat):
        found = tokenised(tokenizer, prefix, [text], return_offsets_mapping=True)["offset_mapping"]
        if len(found[0]) <= limit or tokenizer.truncation_side == "right":
            return [(max(0, a - len(prefix)), max(0, b - len(prefix))) for a, b in found[0]]
    raise InputError(
        f"Cannot tell which words {whose} reads: that takes single texts, and a fast tokeniser "
        "whose truncation_side is 'right'. Use pool='mean', and shorten any text that is too long."
    )


def masked(
    input_ids: Any, real: np.ndarray | None, skipped: int, tokenizer: Any, seed: int
) -> dict[str, np.ndarray]:
    """A text that has masks keeps them. Any other gets some, by the seed and its own tokens."""
    ids = to_numpy(input_ids, "input_ids")
    real = np.ones(ids.shape, bool) if real is None else real
    real = real & (real.cumsum(axis=1) > skipped)
    asked = real & (ids == tokenizer.mask_token_id)
    free = real & ~np.isin(ids, tokenizer.all_special_ids)
    for row in np.flatnonzero(~asked.any(axis=1)):
        places = np.flatnonzero(free[row])
        rng = stream("masked tokens", seed, zlib.crc32(ids[row, places].astype(np.int64).tobytes()))
        asked[row, rng.permutation(places)[: max(1, round(MASKED_SHARE * len(places)))]] = True
    return {"input_ids": np.where(asked, tokenizer.mask_token_id, ids), ASKED: asked}
