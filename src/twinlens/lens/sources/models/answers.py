"""Giving every chat an answer to be scored: its own, or one that the first model writes."""

from numbers import Integral

from twinlens.errors import InputError
from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.models.batches import TextPair
from twinlens.lens.sources.models.examples import Listed, Streamed
from twinlens.lens.sources.models.model import Model

ANSWER_TOKENS = 128
_AT_ONCE = 16


def with_answers(
    examples: Listed | Streamed, writer: Model, generate: bool | int
) -> Listed | Streamed:
    """A text is taken for a user's prompt. A chat that ends with an answer is left as it is."""
    texts = examples.texts or []
    if not generate:
        for number, text in enumerate(texts if writer.reads_text else ()):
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
        writer.source.batch_size or _AT_ONCE,
    )
    for start in range(0, len(waiting), size):
        some = waiting[start : start + size]
        for number, chat in zip(some, writer.answered([chats[n] for n in some], most), strict=True):
            chats[number] = chat
    writer.notes.said.append(f"it wrote {len(waiting):,} of the answers, in up to {most:,} tokens")
    return Listed(chats)
