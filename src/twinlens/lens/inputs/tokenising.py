"""What a Hugging Face tokeniser makes of texts and chats: their tokens, and masks among them."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.batches import ASKED, TextPair
from twinlens.lens.inputs import turns
from twinlens.lens.inputs.templates import Renderer
from twinlens.lens.io.chats import Chat, Completion, PartlyScored
from twinlens.lens.io.numbers import to_numpy
from twinlens.support.randomness import stream

MASKED_SHARE = 0.15
_MARKS = str.maketrans("Ġ▁Ċ", "␣␣↵")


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


def ids_of_chat(tokenizer: Any, template: str, chat: Chat, *, prompt: bool = False) -> list[int]:
    """Of its messages as the template writes them, and with `prompt` of the generation prompt."""
    text = Renderer(tokenizer, template, chat)(chat.messages, prompt=prompt)
    return list(tokenizer([text], add_special_tokens=False, verbose=False)["input_ids"][0])


def of_a_chat(
    tokenizer: Any, template: str, chat: Chat, vocabulary: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and which of them the assistant wrote, with those that end its turns.

    A generated answer keeps its ids, if they mean the same in the tokeniser's `vocabulary`.
    """
    generated = chat.generated if chat.generated and chat.generated.fits(vocabulary) else None
    messages, prompt = (chat.messages[:-1], True) if generated else (chat.messages, False)
    render = Renderer(tokenizer, template, chat)
    text = render(messages, prompt=prompt)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = np.array(found["input_ids"], np.int32)
    starts, ends = np.array(found["offset_mapping"]).reshape(-1, 2).T.copy()
    added = np.isin(ids, list(tokenizer.added_tokens_decoder))
    written = np.zeros(len(ids), bool)
    for span in turns.scored_spans(render, messages, text, prompt=prompt):
        first, stop = np.searchsorted(ends, span.start, "right"), np.searchsorted(starts, span.end)
        written[first:stop] = True
        closed = stop > first and added[stop - 1] and ends[stop - 1] > span.end
        if not (closed or (chat.unfinished and span.message == len(chat.messages) - 1)):
            written[stop : stop + 1] |= added[stop : stop + 1]
    if generated:
        answer = np.array(generated.ids, np.int32)
        return np.append(ids, answer), np.append(written, np.ones(len(answer), bool))
    return ids, written


def of_a_completion(tokenizer: Any, text: Completion) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and which of them hold any of the completion."""
    found = tokenised(tokenizer, "", [text], return_offsets_mapping=True)
    ends = np.array([end for _, end in found["offset_mapping"][0]])
    return np.array(found["input_ids"][0], np.int32), ends > len(text.prompt)


def spans(tokenizer: Any, prefix: str, text: str, limit: int, whose: str) -> list[tuple[int, int]]:
    if tokenizer.is_fast and not isinstance(text, TextPair | PartlyScored):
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
