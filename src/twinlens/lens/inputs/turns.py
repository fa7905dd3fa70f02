"""Where the assistant's turns lie in the text that a template makes of a chat.

Few templates say, and many write a turn differently once others follow it, so a chat's text is not
the sum of its parts. It is rendered a second time with marks in each turn, which finds a place or
two in every one. Each turn is then rendered alone, to see how far it reaches from those places.
So the time grows with the chat's length, and not with its square.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from twinlens.lens.inputs.templates import Renderer
from twinlens.lens.io.chats import REASONING, Chat, Message, Messages, is_scored, says_nothing

_MARK = re.compile("\U0010fff0([0-9]+)[.]([0-9]+)\U0010fff1")  # characters for private use
_STAND_IN = "\U0010fff2"

Mark = tuple[int, int]
"""The number of a message, and of a place in it."""


class Span(NamedTuple):
    message: int
    start: int
    end: int
    """Before the token that ends the turn."""


def scored_spans(
    render: Renderer, messages: Messages, text: str, *, prompt: bool = False
) -> Iterator[Span]:
    """`text` is what `render` makes of the messages. A turn that it leaves out has no span."""
    places, frame = _places(render, messages, text, prompt=prompt), _Frame(render, messages)
    for number, message in enumerate(messages):
        if not is_scored(message):
            continue
        alone, own = _without_marks(frame.after_a_question([_marked(message, number)]))
        if not (marks := [mark for mark in own if mark in places]):
            continue
        opening, closing = frame.opening(alone), _alike_at_the_end(alone, frame.closing)
        before = alone[len(opening) : own[marks[0]]]
        after = alone[own[marks[-1]] : len(alone) - closing]
        first, last = places[marks[0]], places[marks[-1]]
        start = first - _alike_at_the_end(text[max(0, first - len(before)) : first], before)
        # Where reasoning is dropped, its end can happen to match the end of the turn's opening.
        if (found := text.find(opening, max(0, start - len(opening)), first)) >= 0:
            start = max(start, found + len(opening))
        yield Span(number, start, last + _alike(text[last : last + len(after)], after))


class _Frame:
    """What a template puts around the assistant's turn."""

    def __init__(self, render: Renderer, messages: Messages) -> None:
        self._render = render
        system = [each for each in messages[:1] if each["role"] in ("system", "developer")]
        self._question = [*system, {"role": "user", "content": _STAND_IN}]

    def after_a_question(self, turns: Messages, *, prompt: bool = False) -> str:
        return self._render([*self._question, *turns], prompt=prompt).partition(_STAND_IN)[2]

    @cached_property
    def _around_an_answer(self) -> tuple[str, str, str]:
        plain = self.after_a_question([{"role": "assistant", "content": _STAND_IN}])
        return plain.rpartition(_STAND_IN)

    @cached_property
    def _generation_prompt(self) -> str | None:
        prompt = self.after_a_question([], prompt=True)
        return None if prompt == self.after_a_question([]) else prompt

    @property
    def closing(self) -> str:
        return self._around_an_answer[2]

    def opening(self, alone: str) -> str:
        """The start of a turn's text that is not the assistant's own. If the turn opens otherwise
        than a plain answer, as with reasoning, all after the generation prompt is its own."""
        plain = self._around_an_answer[0]
        if alone.startswith(plain):
            return plain
        return commonprefix([alone, self._generation_prompt or plain])  # noqa: RUF071


def _places(render: Renderer, messages: Messages, text: str, *, prompt: bool) -> dict[Mark, int]:
    """Where in the text each mark falls, unless the template leaves it out."""

    def with_marks(only: Mark | None) -> tuple[str, dict[Mark, int]]:
        marked = [_marked(x, n, only) if is_scored(x) else x for n, x in enumerate(messages)]
        return _without_marks(render(marked, prompt=prompt))

    unmarked, places = with_marks(None)
    if unmarked == text:
        return places
    # The marks changed what the template wrote, so each is tried alone.
    found = {}
    for mark in places:
        unmarked, own = with_marks(mark)
        if mark in own:
            found[mark] = min(own[mark], _alike(text, unmarked))
    return found


def _marked(message: Message, number: int, only: Mark | None = None) -> Message:
    """With a mark at the end of its reasoning and of its content, and one in each tool call."""
    count = itertools.count()

    def mark(text: str) -> str:
        place, words = next(count), text.rstrip()
        if only not in (None, (number, place)):
            return text
        return f"{words}\U0010fff0{number}.{place}\U0010fff1{text[len(words) :]}"

    marked = dict(message)
    if message.get(REASONING):
        marked[REASONING] = mark(message[REASONING])
    if message["content"].strip() or says_nothing(message):
        marked["content"] = mark(message["content"])
    if message.get("tool_calls"):
        marked["tool_calls"] = [_marked_call(call, mark) for call in message["tool_calls"]]
    return marked


def _marked_call(call: dict[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
    """In an argument's name if it has one, since templates may look the function's name up."""
    function = dict(call.get("function", {}))
    if isinstance(arguments := function.get("arguments"), dict) and arguments:
        *others, (name, value) = arguments.items()
        function["arguments"] = dict([*others, (mark(str(name)), value)])
    else:
        function["name"] = mark(function.get("name", ""))
    return call | {"function": function}


def _without_marks(text: str) -> tuple[str, dict[Mark, int]]:
    """And where they were, in the order in which they came."""
    places, removed = {}, 0
    for found in _MARK.finditer(text):
        places[int(found[1]), int(found[2])] = found.start() - removed
        removed += len(found[0])
    return _MARK.sub("", text), places


def _alike(a: str, b: str) -> int:
    return len(commonprefix([a, b]))  # noqa: RUF071


def _alike_at_the_end(a: str, b: str) -> int:
    return _alike(a[::-1], b[::-1])


def left_out(tokenizer: Any, template: str, chats: Sequence[Chat]) -> Iterator[str]:
    """What these chats hold that the template has no place for, going by the first of each."""
    for key, name in ((REASONING, "reasoning"), ("tool_calls", "tool calls")):
        holders = ((chat, x) for chat in chats for x in chat.messages if x.get(key))
        for chat, message in itertools.islice(holders, 1):
            frame = _Frame(Renderer(tokenizer, template, chat), chat.messages)
            turn = _marked({"role": "assistant", "content": "", key: message[key]}, 0)
            if not _MARK.search(frame.after_a_question([turn])):
                yield name
    for chat in itertools.islice((chat for chat in chats if chat.tools), 1):
        texts = {
            Renderer(tokenizer, template, x)(x.messages) for x in (chat, Chat.of(chat.messages))
        }
        if len(texts) == 1:
            yield "tools"
