"""Examples of which only a part is scored: a chat, and a prompt with its completion."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]
Messages = list[Message]
REASONING = "reasoning_content"


class PartlyScored(str):
    """Wherever it is only shown or sorted, it passes for its text. Two are equal only if all that
    they hold is, whether or not that shows."""

    _identity: bytes

    def _identify(self, *parts: Any) -> None:
        self._identity = hashlib.sha256(json.dumps(parts, default=str).encode()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartlyScored) and self._identity == other._identity

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity)


class Generated(NamedTuple):
    """An answer as a model wrote it, with the token that it stopped at."""

    ids: list[int]
    tokens: list[str | None]
    """Each id's name in the writer's vocabulary. A spare row of its output layer has none."""

    def fits(self, vocabulary: Mapping[str, int]) -> bool:
        """Whether the ids stand for the same tokens in this vocabulary."""
        named = zip(self.ids, self.tokens, strict=True)
        return all(token is None or vocabulary.get(token) == number for number, token in named)


class Chat(PartlyScored):
    messages: Messages
    """As transformers takes them. Each has a `role` and a text for `content`. The assistant's may
    have `reasoning_content`, `tool_calls`, and a `weight` that is 0 if it is not to be scored."""
    tools: list[Any]
    unfinished: bool
    """Its last turn was cut short, so the token that ends a turn is not the assistant's."""
    generated: Generated | None
    """Its last turn, if a model wrote that."""

    @classmethod
    def of(
        cls,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] = (),
        unfinished: bool = False,
        generated: Generated | None = None,
    ) -> "Chat":
        chat = cls("\n".join(f"{each['role']}: {' '.join(_shown(each))}" for each in messages))
        chat.messages, chat.tools = [dict(each) for each in messages], list(tools)
        chat.unfinished, chat.generated = unfinished, generated
        chat._identify(chat.messages, chat.tools, unfinished, generated)
        return chat


class Completion(PartlyScored):
    """Plain text that no template frames."""

    prompt: str
    completion: str

    @classmethod
    def of(cls, prompt: str, completion: str) -> "Completion":
        text = cls(prompt + completion)
        text.prompt, text.completion = prompt, completion
        text._identify(prompt, completion)
        return text


def is_scored(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def says_nothing(message: Mapping[str, Any]) -> bool:
    return not (message["content"].strip() or message.get(REASONING) or message.get("tool_calls"))


def _shown(message: Mapping[str, Any]) -> Iterator[str]:
    if message.get(REASONING):
        yield f"[reasoning: {message[REASONING]}]"
    if message["content"]:
        yield message["content"]
    for call in message.get("tool_calls") or ():
        yield f"[call: {json.dumps(call.get('function', call), ensure_ascii=False, default=str)}]"
