"""Texts, chats, a picture and a sound that try what a user's own inputs may not."""

from typing import Any

import numpy as np

from twinlens.lens.io.chats import Chat

TEXTS = (
    "The Quick brown fox, they're told, WON'T jump.",
    "It cost 1987 or $1,234,567.89, or 3.14159e10 at 20250131T120000.",
    "one  two   three    four",
    "first line\n\nsecond line \n\n\n  third line\t\ttabbed",
    "def f(x):\n    if x != 10:\n        return {'key': [x ** 2]}  # note\n",
    "Ça coûte très cher à Zürich, señor!",
    "Привет, мир. Γειά σου. 你好，世界。 こんにちは。",
    "“Well…” — yes?! 🙂 50% & #1 (see a/b_c-d)",
)
"""Each is in Unicode's composed form, and none starts with a space. Sound engines differ there."""

_QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
_ANSWER = {"role": "assistant", "content": "It is raining."}
_SYSTEM = {"role": "system", "content": "Answer in one sentence."}
_THANKS = {"role": "user", "content": "Thank you."}
_CALL = {"name": "weather", "arguments": {"place": "Oslo"}}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
}
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "rain"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Look up the weather.",
        "parameters": {
            "type": "object",
            "properties": {"place": {"type": "string", "description": "A town."}},
            "required": ["place"],
        },
    },
}

PLAIN_CHAT = Chat.of([_QUESTION, _ANSWER])
CHATS = {
    "a plain chat": (PLAIN_CHAT, False),
    "the generation prompt": (Chat.of([_QUESTION]), True),
    "a system turn": (Chat.of([_SYSTEM, _QUESTION, _ANSWER]), False),
    "a second question": (Chat.of([_QUESTION, _ANSWER, _THANKS]), True),
}
"""By what it tries: a chat, and whether the generation prompt follows it."""
CHATS_WITH_TOOLS = {
    "tools": (Chat.of([_QUESTION, _ANSWER], tools=[_TOOL]), False),
    "a tool call": (Chat.of([_QUESTION, _CALLING, _RESULT, _ANSWER], tools=[_TOOL]), False),
}


def picture() -> Any:
    """Not square, with colours that differ by channel and with detail, so that cropping, the order
    of channels and the way of resizing all show."""
    from PIL import Image

    patches = np.random.default_rng(0).integers(256, size=(30, 42, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((420, 300), Image.Resampling.NEAREST)


def sound(rate: int) -> np.ndarray:
    """A second of a rising tone, in noise and off centre."""
    seconds = np.arange(rate) / rate
    noise = np.random.default_rng(0).standard_normal(rate)
    tone = np.sin(2 * np.pi * (200 + 1500 * seconds) * seconds)
    return np.asarray(0.3 * tone + 0.02 * noise + 0.05, np.float32)
