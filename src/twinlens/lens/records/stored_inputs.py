"""A record's inputs, as JSON with the tensors kept beside it. Nothing is pickled."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import array_api_compat as compat
import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.batches import TextPair, is_texts
from twinlens.lens.inputs.examples import Listed, Streamed
from twinlens.lens.inputs.text import Tokens
from twinlens.lens.io.chats import Chat, Completion, Generated
from twinlens.lens.io.images import open_image
from twinlens.lens.records import folder
from twinlens.lens.stats.devices import to_host
from twinlens.support.extras import require_torch
from twinlens.support.files import is_inside
from twinlens.support.text import encodable

Tensors = dict[str, np.ndarray]


def stored_examples(examples: Listed | Streamed, tensors: Tensors, staged: Path) -> dict[str, Any]:
    """Their layout. Their tensors are added to `tensors`, and any images are copied."""
    if isinstance(examples, Streamed):
        return {"batches": [_stored(part.content, tensors) for part in examples.peek()]}
    if not examples.images:
        skipped = {"skipped": examples.skipped} if examples.skipped else {}
        return {"examples": _stored(examples.items, tensors), **skipped}
    (staged / folder.IMAGES).mkdir()
    files = []
    for number, image in enumerate(examples.items):
        is_file = isinstance(image, Path)
        name = examples.describe(number) if examples.in_a_folder else f"{number}/{_name(image)}"
        path = staged / folder.IMAGES / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_file:
            shutil.copyfile(image, path)
        else:
            open_image(image).save(path)
        files.append(name)
    return {"images": files}


def _name(image: Any) -> str:
    return encodable(image.name) if isinstance(image, Path) else "image.png"


def restored_examples(
    layout: Mapping[str, Any], tensors: Mapping[str, np.ndarray], path: Path
) -> Listed | Streamed:
    if "batches" in layout:
        return Streamed([_restored(batch, tensors) for batch in layout["batches"]])
    if "images" in layout:
        home = path / folder.IMAGES
        return Listed([home / name for name in layout["images"] if is_inside(name)], home)
    return Listed(_restored(layout["examples"], tensors), skipped=layout.get("skipped", ()))


def _stored(value: Any, tensors: Tensors) -> Any:
    if is_texts(value):
        return {"texts": [_stored_text(text) for text in value]}
    if isinstance(value, np.ndarray) or compat.is_torch_array(value):
        if (x := to_host(value)).dtype.kind in "biuf":
            tensors[name := f"input {len(tensors)}"] = x
            return {"tensor": name, "torch": not isinstance(value, np.ndarray)}
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"mapping": {key: _stored(inner, tensors) for key, inner in value.items()}}
    elif type(value) in (list, tuple):
        return {type(value).__name__: [_stored(inner, tensors) for inner in value]}
    elif value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    raise InputError(
        f"A record cannot hold inputs of type {type(value).__name__}. Give texts, chats, a list of "
        "images, or tensors of numbers, alone or in tuples and dictionaries."
    )


def _restored(layout: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Any:
    if "texts" in layout:
        return [_restored_text(text) for text in layout["texts"]]
    if "tensor" in layout:
        x = np.array(tensors[layout["tensor"]])
        return require_torch("This record").from_numpy(x) if layout["torch"] else x
    if "mapping" in layout:
        return {key: _restored(inner, tensors) for key, inner in layout["mapping"].items()}
    for kind in (list, tuple):
        if kind.__name__ in layout:
            return kind(_restored(inner, tensors) for inner in layout[kind.__name__])
    return layout["value"]


def _stored_text(text: str) -> Any:
    if isinstance(text, Chat):
        extras = {"tools": text.tools, "generated": text.generated}
        held = {key: value for key, value in extras.items() if value}
        return {"messages": text.messages, "unfinished": text.unfinished, **held}
    if isinstance(text, Completion):
        return {"prompt": text.prompt, "completion": text.completion}
    return [text.first, text.second] if isinstance(text, TextPair) else text


def _restored_text(stored: Any) -> str:
    if isinstance(stored, dict) and "completion" in stored:
        return Completion.of(stored["prompt"], stored["completion"])
    if isinstance(stored, dict):
        return Chat.of(
            stored["messages"],
            tools=stored.get("tools", ()),
            unfinished=stored["unfinished"],
            generated=Generated(*stored["generated"]) if "generated" in stored else None,
        )
    return TextPair.of(*stored) if isinstance(stored, list) else str(stored)


def stored_tokens(tokens: Sequence[Tokens]) -> Tensors:
    """Each text's, end to end. A later version of its tokeniser may give others."""
    found = {"token counts": np.array([len(each.ids) for each in tokens])}
    for name, columns in zip(Tokens._fields, zip(*tokens, strict=True), strict=True):
        if any(x is not None for x in columns):
            filled = (
                0 * own.ids if x is None else x for x, own in zip(columns, tokens, strict=True)
            )
            found[f"token {name}"] = np.concatenate(list(filled))
    return found


def restored_tokens(tensors: Mapping[str, np.ndarray]) -> list[Tokens]:
    edges = tensors["token counts"].cumsum()[:-1]
    columns: list[Any] = [
        np.split(tensors[key], edges) if (key := f"token {name}") in tensors else repeat(None)
        for name in Tokens._fields
    ]
    return list(map(Tokens, *columns))
