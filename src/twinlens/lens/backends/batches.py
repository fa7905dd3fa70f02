"""The shapes that a user's batch comes in: a tensor, `(x, y)`, a dictionary, or a list of texts."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.components import Shape
from twinlens.lens.io.chat_forms import with_chats
from twinlens.lens.io.chats import Chat, Completion
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.row_index import identities_of

LABEL_KEYS = ("labels", "label", "y", "target")
ASKED = "asked"
"""In a masked language model's batch, the key that marks the tokens that it must fill in."""
SCORED = "scored_positions"
"""The key that marks the positions that count, if not all do: those that predict a reply."""
TARGETS = "target_tokens"
"""The key of the token that is right at each position, if the batch came with labels."""
REAL = "real_positions"
"""The key of a mask that the model itself is not to be given."""
DECODER_TARGETS = "decoder_targets"
"""The key of what an encoder-decoder is to write."""


class TextPair(str):
    """Two texts that are one example. Wherever it is only shown or sorted, it passes for one."""

    first: str
    second: str

    @classmethod
    def of(cls, first: str, second: str) -> "TextPair":
        pair = cls(f"{first} | {second}")
        pair.first, pair.second = first, second
        return pair


def as_texts(items: Any) -> Any:
    """Chats, and tuples of two texts, become one text each. Anything else stays as it is."""
    items = with_chats(items)
    if not isinstance(items, list | tuple) or not items:
        return items
    if not all(is_texts(each) and len(each) == 2 for each in items):
        return items
    if not all(isinstance(each, tuple) for each in items):
        raise InputError(
            "The inputs are lists of two texts, which may be pairs or batches. Give each pair as "
            "a tuple, or all the texts in one list."
        )
    return [TextPair.of(*each) for each in items]


def as_given(texts: Sequence[str], prefix: str) -> list[Any]:
    """For the user's own code: after the prefix, with pairs as tuples and chats as messages."""
    if chats := [text.messages for text in texts if isinstance(text, Chat)]:
        return deepcopy(chats)
    return [(prefix + t.first, t.second) if isinstance(t, TextPair) else prefix + t for t in texts]


def is_raw(value: Any) -> bool:
    """Whether it is a list of texts or images, which a model's own processor must prepare."""
    listed = isinstance(value, list | tuple) and len(value) > 0
    return listed and all(isinstance(x, str | Path) or hasattr(x, "convert") for x in value)


def is_texts(value: Any) -> bool:
    return is_raw(value) and isinstance(value[0], str)


def targets_of(batch: Any) -> Any:
    """What it holds beside the inputs, if anything."""
    return _split(batch)[1]


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        return {key: value for key, value in batch.items() if key not in LABEL_KEYS}, labels
    if isinstance(batch, list | tuple) and not is_raw(batch):
        return batch[0], batch[1] if len(batch) == 2 else None
    return batch, None


def first_part(batch: Any) -> Any:
    return _split(batch)[0]


def inputs_of(batch: Any) -> Any:
    """What a module is given. A tuple that may hold more inputs than its first item is refused."""
    inputs, second = _split(batch)
    if isinstance(batch, list | tuple) and not is_raw(batch):
        same_shape = getattr(second, "shape", None) == getattr(inputs, "shape", ())
        mask_like = same_shape and inputs.ndim == 2 and np.isin(to_numpy(second, "y"), (0, 1)).all()
        if len(batch) > 2 or mask_like:
            raise InputError(
                f"A batch has {len(batch)} parts, and they may not be (x, y). Make each batch a "
                "dictionary with input_ids, attention_mask and labels, or pass forward= and mask=."
            )
    return inputs


def labels_of(batch: Any, examples: int) -> np.ndarray | None:
    """Its labels, if they are one whole number for each example."""
    found = _split(batch)[1]
    labels = to_numpy(found, "labels").ravel() if hasattr(found, "shape") else np.empty(0)
    whole = labels.dtype.kind in "biuf" and np.array_equal(labels, labels.round())
    return labels.astype(np.int64) if len(labels) == examples and whole else None


def without_marks(batch: Any) -> Any:
    """Without the keys that say which positions count, which are not for the model."""
    marks = (ASKED, SCORED, TARGETS, REAL)
    if isinstance(batch, dict) and any(key in batch for key in marks):
        return {key: value for key, value in batch.items() if key not in marks}
    return batch


def field_of(batch: Any, key: str) -> Any:
    inputs = _split(batch)[0]
    return inputs.get(key) if isinstance(inputs, Mapping) else None


def columns_of(batch: Any) -> Iterator[Any]:
    """Each tensor, or list of texts, in it. All have the examples first."""
    if getattr(batch, "shape", ()) or is_raw(batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for inner in batch.values() if isinstance(batch, Mapping) else batch:
            yield from columns_of(inner)


def sizes_in(batch: Any) -> list[Shape]:
    """Of one example, in each of its tensors."""
    return [tuple(getattr(column, "shape", ())[1:]) for column in columns_of(batch)]


def size_of(batch: Any) -> int:
    for column in columns_of(batch):
        return len(column)
    raise InputError(
        f"A batch, a {type(batch).__name__}, holds no tensors or texts. If it came from a "
        "tokeniser, ask that for return_tensors='pt'."
    )


def fingerprint(batch: Any) -> int:
    checksum = 0
    for column in columns_of(batch):
        data = repr(column).encode() if is_raw(column) else to_numpy(column, "A batch").tobytes()
        checksum = zlib.crc32(data, checksum)
    return checksum


def identities_in(batch: Any) -> np.ndarray | None:
    """A number for each example, equal for identical ones. None for pictures, which are not opened
    for this."""
    columns = list(columns_of(batch))
    if any(map(is_raw, columns)):
        return identities_of(batch) if is_texts(batch) else None
    arrays = [to_numpy(column, "The inputs") for column in columns]
    if any(x.dtype.hasobject for x in arrays):
        return None
    return identities_of(
        hashlib.sha256(b"".join(x.tobytes() for x in example)).digest()
        for example in zip(*arrays, strict=True)
    )


def changed(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The same batch, with each of its tensors or lists of texts changed."""
    if getattr(batch, "shape", ()) or is_raw(batch):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: changed(inner, change) for key, inner in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(type(batch), "_make", type(batch))(changed(inner, change) for inner in batch)
    return batch


def rows_of(batch: Any, rows: Sequence[int] | np.ndarray) -> Any:
    """Some of its examples. Whatever has another length is shared by them all."""
    size, numbers = size_of(batch), np.asarray(rows)

    def take(column: Any) -> Any:
        if len(column) != size:
            return column
        if is_raw(column):
            return [column[number] for number in numbers]
        return getattr(column, "iloc", column)[numbers]

    return changed(batch, take)


def unpadded(batch: Any, mask: np.ndarray) -> Any:
    """Only the real positions of examples that all have them in the same places."""

    def crop(column: Any) -> Any:
        fits = tuple(getattr(column, "shape", ())[:2]) == mask.shape
        return column[:, np.flatnonzero(mask[0])] if fits else column

    cropped = changed(batch, crop)
    if isinstance(batch, Mapping):  # a decoder's inputs have positions of their own
        cropped |= {key: value for key, value in batch.items() if "decoder" in str(key)}
    return cropped


def by_token(batch: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """With each array changed that has a value for each token. A decoder's have their own."""
    shape = batch["input_ids"].shape
    return {
        key: change(x) if getattr(x, "shape", ()) == shape and "decoder" not in key else x
        for key, x in batch.items()
    }


def shortened(batch: Any, most: int = 32) -> Any:
    """Texts cut to so many words, or tokens to so many. Long examples still differ in length, so
    that padding can be tried."""
    if is_raw(batch):
        texts = enumerate(batch) if is_texts(batch) else ()
        return [_first_words(text, most >> n % 3) for n, text in texts] or batch
    inputs = _split(batch)[0]
    ids: Any = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
    if getattr(ids, "ndim", 0) != 2 or "int" not in str(ids.dtype) or ids.shape[1] <= 4 * most:
        return batch
    mask = field_of(batch, "attention_mask")
    real = np.ones(ids.shape, bool) if mask is None else to_numpy(mask, "The mask") != 0
    start = int(real.argmax(axis=1).max())  # past any padding on the left

    def crop(column: Any) -> Any:
        fits = tuple(getattr(column, "shape", ())[:2]) == real.shape
        return column[:, start : start + most] if fits else column

    short = changed(batch, crop)
    if mask is not None and isinstance(short, dict) and len(real) > 1:
        short["attention_mask"] = short["attention_mask"] * 1  # a copy
        short["attention_mask"][-1, most // 2 :] = 0
    return short


def _first_words(text: str, count: int) -> str:
    if isinstance(text, Chat):
        turns = [turn | {"content": _first_words(turn["content"], count)} for turn in text.messages]
        return Chat.of(turns)
    if isinstance(text, Completion):
        return Completion.of(_first_words(text.prompt, count), _first_words(text.completion, count))
    if isinstance(text, TextPair):
        return TextPair.of(_first_words(text.first, count), _first_words(text.second, count))
    return " ".join(text.split(" ")[:count])[: 8 * count] if text[: 8 * count].strip() else text
