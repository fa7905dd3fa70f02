"""Giving every chat an answer to be scored: its own, or one that the first model writes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np

from twinlens.errors import InputError, joined
from twinlens.lens.backends.base import NEXT, Generating
from twinlens.lens.backends.batches import TextPair
from twinlens.lens.inputs import tokenising, turns
from twinlens.lens.inputs.encoding import Encoder
from twinlens.lens.inputs.examples import Listed, Streamed
from twinlens.lens.io.chats import Chat, Completion, Generated, is_scored, says_nothing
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
    _say_what_is_left_out(writer, texts, notes)
    if not generate:
        for number, text in enumerate(texts if writer.tokenises else ()):
            if isinstance(text, Chat) and not any(map(is_scored, text.messages)):
                row = examples.rows[number] if isinstance(examples, Listed) else number
                raise InputError(
                    f"Chat {row} has no turn of the assistant to score. Add one, or have the "
                    "first model write it, with --generate (generate=True)."
                )
        return examples
    if not isinstance(generate, Integral) or generate < 0:
        raise InputError(f"generate must be True, or a number of tokens; found {generate!r}.")
    if not texts or isinstance(texts[0], TextPair) or not isinstance(examples, Listed):
        raise InputError("generate needs prompts. Give a list or a file of texts, or of chats.")
    most = ANSWER_TOKENS if generate is True else int(generate)
    waiting = {n: chat for n, text in enumerate(texts) if (chat := _question(text)) is not None}
    answered = dict(_answered(writer, waiting, most, batch_size or _AT_ONCE)) if waiting else {}
    notes.say(f"it wrote {len(waiting):,} of the replies, in up to {most:,} tokens")
    items = [answered.get(number, text) for number, text in enumerate(texts)]
    return Listed(items, skipped=examples.skipped)


def _say_what_is_left_out(model: Encoder, texts: Sequence[str], notes: Notes) -> None:
    if model.text and model.tokenises:
        chats = [text for text in texts if isinstance(text, Chat)]
        if names := list(turns.left_out(model.text.tokenizer, model.text.chat_template, chats)):
            notes.say(f"without the chats' {joined(names)}, which its template leaves out")


def _question(text: str) -> Chat | None:
    """The chat that is to be answered, if it has no answer yet or an empty one."""
    if isinstance(text, Completion) and text.completion.strip():
        return None
    if not isinstance(text, Chat):
        return Chat.of([{"role": "user", "content": str(text)}])
    *earlier, last = text.messages
    if last["role"] != "assistant":
        return text
    return Chat.of(earlier, tools=text.tools) if says_nothing(last) else None


def _answered(
    writer: Encoder, chats: dict[int, Chat], most_tokens: int, batch_size: int
) -> Iterator[tuple[int, Chat]]:
    backend, text = writer.backend, writer.text
    writes = writer.tokenises and writer.info.predicts == NEXT
    if not (writes and text and isinstance(backend, Generating)):
        raise InputError(f"{writer.name} cannot write replies. Put a chat model first.")
    tokenizer, names = text.tokenizer, {number: name for name, number in text.vocabulary.items()}
    prompts = {
        number: np.array(tokenising.ids_of_chat(tokenizer, text.chat_template, chat, prompt=True))
        for number, chat in chats.items()
    }
    by_room = defaultdict(list)  # so that a long prompt does not shorten the answers beside it
    for number in sorted(prompts, key=lambda number: len(prompts[number])):
        by_room[min(most_tokens, text.limit - len(prompts[number]))].append(number)

    for room, numbers in by_room.items():
        for start in range(0, len(numbers), batch_size):
            some = numbers[start : start + batch_size]
            answers: list[tuple[list[int], bool]] = [([], False)] * len(some)
            if room > 0:
                answers = backend.generate([prompts[n] for n in some], room, tokenizer.eos_token_id)
            for number, (ids, stopped) in zip(some, answers, strict=True):
                content = tokenizer.decode(ids, skip_special_tokens=True)
                answered = Chat.of(
                    [*chats[number].messages, {"role": "assistant", "content": content}],
                    tools=chats[number].tools,
                    unfinished=not stopped,
                    generated=Generated(list(map(int, ids)), [names.get(each) for each in ids]),
                )
                yield number, answered
