"""The forms that chats are stored in: OpenAI's, ShareGPT's, Alpaca's and TRL's."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError
from twinlens.lens.io.chats import REASONING, Chat, Completion, Message, Messages, says_nothing

_LISTS = ("messages", "conversations", "conversation")
"""The keys that a row's messages may be under."""
_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*(\{\s*["']\w+["']\s*:|\]\s*$)""")


def with_chats(rows: Any, where: str = "") -> Any:
    """If the rows are chats, each as a `Chat` or `Completion`, or as "" if it is empty. Anything
    else stays as it is. `where` follows a row's number in a message."""
    if not isinstance(rows, list | tuple) or not are_chats(rows):
        return rows
    chats = []
    for number, row in enumerate(rows):
        try:
            chats.append(_chat(row))
        except InputError as error:
            raise InputError(f"Input {number}{where} is not a chat. {error}") from None
    if {Chat, Completion} <= set(map(type, chats)):
        raise InputError(f"The inputs{where} mix chats with plain completions. Give one kind.")
    return chats


def are_chats(rows: Iterable[Any]) -> bool:
    """It goes by the first row that holds any messages or text."""
    for row in rows:
        if not isinstance(row, Mapping):
            if not is_empty(row):
                return not isinstance(row, str) and _are_messages(row)
        elif _is_alpaca(row) or _is_trl(row) or any(_are_messages(row.get(x)) for x in _LISTS):
            return True
        elif not _is_empty_row(row):
            return False
    return False


def is_empty(value: Any) -> bool:
    """Blank text, a missing value, or an empty list."""
    if isinstance(value, str):
        return not value.strip()
    if _is_list(value) or isinstance(value, Mapping):
        return len(value) == 0
    return value is None or value is pd.NA or (isinstance(value, float) and np.isnan(value))


def _is_list(value: Any) -> bool:
    """Parquet's lists come from pandas as arrays of objects."""
    of_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return of_objects or isinstance(value, list | tuple)


def _is_empty_row(row: Mapping[str, Any]) -> bool:
    """Beside its empty messages it may have an id, say."""
    main = [row[key] for key in (*_LISTS, "instruction", "prompt") if key in row][:1]
    return all(is_empty(x) or (isinstance(x, str) and x == "[]") for x in main or row.values())


def _is_alpaca(row: Mapping[str, Any]) -> bool:
    """Columns of these names may also be a batch's tensors, or lists of its texts."""
    return isinstance(row.get("instruction"), str) and ("output" in row or "input" in row)


def _is_trl(row: Mapping[str, Any]) -> bool:
    prompt = row.get("prompt")
    return _are_messages(prompt) or (isinstance(prompt, str) and "completion" in row)


def _are_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_SPELLED_MESSAGES.match(value) and re.search("""["'](role|from)["']""", value))
    listed = _is_list(value) and len(value) and isinstance(value[0], Mapping)
    return bool(listed and {"role", "from"} & value[0].keys())


# Rows


def _chat(row: Any) -> str:
    row = row if isinstance(row, Mapping) else {"messages": row}
    if stored := [row[key] for key in _LISTS if _are_messages(row.get(key))]:
        messages = _messages(stored[0])
    elif _is_alpaca(row) or ("instruction" in row and is_empty(row["instruction"])):
        messages = _of_alpaca(row)
    elif _are_messages(row.get("prompt")) or _are_messages(row.get("completion")):
        messages = _of_trl(row)
    elif "prompt" in row and "completion" in row:
        text = Completion.of(_text(row, "prompt"), _text(row, "completion"))
        return text if text.strip() else ""
    elif _is_empty_row(row):
        return ""
    else:
        raise InputError("Give a list of messages, each with a 'role' and a 'content'.")

    if all(map(says_nothing, messages)):
        return ""
    if (system := _text(row, "system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _listed(row.get("tools"), "tools") or _listed(row.get("functions"), "functions")
    return Chat.of(messages, tools=[_tool(tool) for tool in tools])


def _of_alpaca(row: Mapping[str, Any]) -> Messages:
    """A line break joins the instruction to its input, as in LLaMA-Factory."""
    messages = []
    for pair in _listed(row.get("history"), "history"):
        if not (_is_list(pair) and len(pair) == 2 and all(isinstance(x, str) for x in pair)):
            raise InputError("Its 'history' must be pairs of an instruction and a response.")
        messages.append({"role": "user", "content": pair[0]})
        messages.append({"role": "assistant", "content": pair[1]})
    question = "\n".join(filter(None, [_text(row, "instruction"), _text(row, "input")]))
    messages.append({"role": "user", "content": question})
    if "output" in row:
        messages.append({"role": "assistant", "content": _text(row, "output")})
    return messages


def _of_trl(row: Mapping[str, Any]) -> Messages:
    def side(key: str, role: str) -> Messages:
        value = row.get(key)
        if isinstance(value, str) and value.strip() and not _SPELLED_MESSAGES.match(value):
            return [{"role": role, "content": value}]
        return _messages(value)

    prompt = [x | {"weight": 0} if x["role"] == "assistant" else x for x in side("prompt", "user")]
    return prompt + side("completion", "assistant")


def _text(row: Mapping[str, Any], key: str) -> str:
    value = row.get(key)
    if isinstance(value, str):
        return value
    if not is_empty(value):
        raise InputError(f"Its {key!r} is {str(value)[:40]}, not text. Put it in quotation marks.")
    return ""


def _listed(value: Any, name: str) -> list[Any]:
    """A list may be spelled out: in JSON, or as Python prints it, which pandas saves in a cell."""
    if is_empty(value):
        return []
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if isinstance(value, Mapping):
        return [value]
    if not _is_list(value):
        raise InputError(f"Its {name!r} must be a list, in JSON; found {str(value)[:40]!r}.")
    return list(value)


def _tool(tool: Any) -> Any:
    """LLaMA-Factory, and OpenAI's older `functions`, leave out the wrapping."""
    if not isinstance(tool, Mapping):
        raise InputError("Each of its 'tools' must be an object that describes a function.")
    if "function" in tool or "name" not in tool:
        return _plain(tool)
    function = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": _plain(function)}


def _plain(value: Any) -> Any:
    """Of the types that JSON has."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(inner) for inner in value]
    return value.item() if isinstance(value, np.generic) else value


# Messages


def _messages(stored: Any) -> Messages:
    return [_message(each) for each in _listed(stored, "messages")]


def _message(stored: Any) -> Message:
    """Keys that it does not know, such as `tool_call_id`, are kept for the template."""
    rest = _plain(stored) if isinstance(stored, Mapping) else {}
    has_content = {"content", "value", "tool_calls", "function_call", "refusal"} & rest.keys()
    role, content = _taken(rest, "role", "from"), _taken(rest, "content", "value", "refusal")
    reasoning, calls = _taken(rest, *_REASONING_KEYS), _taken(rest, "tool_calls", "function_call")
    if not isinstance(role, str) or not (has_content or reasoning):
        raise InputError("Give each message a 'role' and a 'content', or a 'from' and a 'value'.")
    role = role.strip().lower()
    if role == "function_call":
        role, content, calls = "assistant", None, content
    if not isinstance(reasoning or "", str):
        raise InputError("A message's reasoning must be text.")

    text, thoughts = _joined_parts(content)
    message: Message = {"role": _ROLES.get(role, role), "content": text}
    if reasoning or thoughts:
        message[REASONING] = reasoning or thoughts
    if calls := _listed(calls, "tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    return message | {key: rest[key] for key in sorted(rest, key=str) if rest[key] is not None}


def _taken(message: Message, *keys: str) -> Any:
    """Removes keys that mean the same, and gives the first value that they had."""
    values = [message.pop(key, None) for key in keys]
    return next((value for value in values if value not in (None, "", [])), None)


def _joined_parts(content: Any) -> tuple[str, str]:
    """Its text, and its reasoning."""
    texts, thoughts = [], []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise InputError(f"A message holds {str(part)[:40]}. Give text, or a list of parts.")
        kind = part.get("type") or "text"
        text = _taken(part, "text", str(kind)) or ""
        if kind not in (*_TEXT_PARTS, *_REASONING_KEYS) or not isinstance(text, str):
            raise InputError(
                f"A message has a part of type {kind!r}, and only text can be scored. Remove that "
                "part, or the chat."
            )
        if kind in _TEXT_PARTS:
            texts.append(text)
        else:
            thoughts.append(text)
    return "".join(texts), "".join(thoughts)


def _call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI stores a string of JSON."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError("Give each tool call the 'name' of a function, and its 'arguments'.")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # what a model wrote need not be JSON
            arguments = json.loads(arguments)
    found = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return found | ({"id": call["id"]} if call.get("id") else {})
