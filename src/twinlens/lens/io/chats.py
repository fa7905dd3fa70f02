"""A chat, which is a list of messages, as one example."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinlens.errors import InputError

Messages = list[dict[str, Any]]


class Chat(str):
    """Wherever it is only shown or sorted, it passes for its transcript."""

    messages: Messages
    unfinished: bool
    """Its last turn was cut short, so the token that ends a turn is not the assistant's."""

    @classmethod
    def of(cls, messages: Sequence[Mapping[str, Any]], *, unfinished: bool = False) -> "Chat":
        chat = cls("\n".join(f"{each['role']}: {each['content']}" for each in messages))
        chat.messages, chat.unfinished = [dict(each) for each in messages], unfinished
        return chat


def with_chats(items: Any) -> Any:
    """Lists of messages, bare or under `messages`, are chats. Anything else stays as it is."""
    if not isinstance(items, list | tuple) or not items or _messages(items[0]) is None:
        return items
    chats = []
    for number, each in enumerate(items):
        messages = _messages(each)
        if messages is None or not all(map(_is_message, messages)):
            raise InputError(
                f"Input {number} is not a chat like the first. Give a list of messages, each with "
                "a 'role' and a 'content' that are text."
            )
        chats.append(Chat.of(messages))
    return chats


def _messages(value: Any) -> Sequence[Any] | None:
    value = value.get("messages") if isinstance(value, Mapping) else value
    listed = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
    return value if listed and {"role", "from"} & value[0].keys() else None


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in keys)
