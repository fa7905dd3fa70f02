"""Giving every chat an answer to be scored: its own, or one that the first model writes."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.base import NEXT, Generating
from twinlens.lens.backends.batches import TextPair
from twinlens.lens.inputs import tokenising
from twinlens.lens.inputs.encoding import Encoder
from twinlens.lens.inputs.examples import Listed, Streamed
from twinlens.lens.io.chats import Chat
from twinlens.lens.notes import Notes

ANSWER_TOKENS = 128
_AT_ONCE = 16


def with_answers(
    examples: Listed | Streamed,
    writer: Encoder,
    generate: bool | int,
    batch_size: int | None,
    notes: Notes,
) -> Listed | Streamed:
    """A text is taken for a user's prompt. A chat that ends with an answer is left as it is."""
    texts = examples.texts or []
    if not generate:
        for number, text in enumerate(texts if writer.tokenises else ()):
            if isinstance(text, Chat) and all(x["role"] != "assistant" for x in text.messages):
                raise InputError(
                    f"Chat {number} has no turn of the assistant to score. Add one, or have the "
                    "first model write it, with --generate (generate=True)."
                )
        return examples
    if not isinstance(generate, Integral) or generate < 0:
        raise InputError(f"generate must be True, or a number of tokens; found {generate!r}.")
    if not texts or isinstance(texts[0], TextPair):
        raise InputError("generate needs prompts. Give a list or a file of texts, or of chats.")
    chats = [x if isinstance(x, Chat) else Chat.of([{"role": "user", "content": x}]) for x in texts]
    waiting = [n for n, chat in enumerate(chats) if chat.messages[-1]["role"] != "assistant"]
    waiting.sort(key=lambda number: len(chats[number]))
    most, size = (
        ANSWER_TOKENS if generate is True else generate,
        batch_size or _AT_ONCE,
    )
    for start in range(0, len(waiting), size):
        some = waiting[start : start + size]
        for number, chat in zip(
            some, _answered(writer, [chats[n] for n in some], most), strict=True
        ):
            chats[number] = chat
    notes.say(f"it wrote {len(waiting):,} of the answers, in up to {most:,} tokens")
    return Listed(chats)


def _answered(writer: Encoder, chats: Sequence[Chat], most_tokens: int) -> list[Chat]:
    backend, text = writer.backend, writer.text
    writes = writer.tokenises and writer.info.predicts == NEXT
    if not (writes and text and isinstance(backend, Generating)):
        raise InputError(f"{writer.name} cannot write answers. Put a chat model first.")
    tokenizer = text.tokenizer
    rendered = [
        tokenising.rendered(tokenizer, text.chat_template, chat.messages, prompt=True)
        for chat in chats
    ]
    prompts = tokenizer(rendered, add_special_tokens=False, verbose=False)["input_ids"]
    room = max(1, min(most_tokens, text.limit - max(map(len, prompts))))
    answers = backend.generate(list(map(np.array, prompts)), room, tokenizer.eos_token_id)
    found = []
    for chat, (ids, stopped) in zip(chats, answers, strict=True):
        turn = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        found.append(Chat.of([*chat.messages, turn], unfinished=not stopped))
    return found
