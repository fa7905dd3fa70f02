"""The examples that models are run on, in parts small enough for one forward pass."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.sources.arrays import to_numpy
from twinlens.sources.columns import read_texts
from twinlens.sources.patterns import natural

LABEL_KEYS = ("labels", "label", "y", "target")
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Part:
    content: Any
    numbers: np.ndarray
    """Which examples these are, counting from 0."""


def arrays_in(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple):
        for inner in batch.values() if isinstance(batch, Mapping) else batch:
            yield from arrays_in(inner)
    elif getattr(batch, "shape", ()) or isinstance(batch, str):
        yield batch


def labels_in(batch: Any) -> np.ndarray | None:
    """The y of `(x, y)`, or a dictionary's labels, if they are whole numbers."""
    if isinstance(batch, Mapping):
        found = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    else:
        found = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
    labels = to_numpy(found, "labels") if hasattr(found, "shape") else None
    return labels if labels is not None and labels.dtype.kind in "iu" else None


class Listed:
    """Examples that can be taken in any order: texts, images, or the rows of one tensor."""

    def __init__(self, items: Any, folder: Path | None = None) -> None:
        self.items, self._folder = items, folder
        self.count = len(items) if isinstance(items, list) else len(next(arrays_in(items)))
        self.texts = isinstance(items, list) and isinstance(items[0], str)
        self.part_size = 8 if isinstance(items, list) else 64

    def take(self, numbers: np.ndarray) -> Part:
        if isinstance(self.items, list):
            return Part([self.items[number] for number in numbers], numbers)
        if isinstance(self.items, Mapping):
            return Part({key: value[numbers] for key, value in self.items.items()}, numbers)
        if isinstance(self.items, tuple):
            return Part(tuple(value[numbers] for value in self.items), numbers)
        return Part(self.items[numbers], numbers)

    def describe(self, example: int) -> str:
        item = self.items[example] if isinstance(self.items, list) else None
        if isinstance(item, Path):
            return str(item.relative_to(self._folder) if self._folder else item)
        return item if isinstance(item, str) else f"example {example}"


class Streamed:
    """A loader or generator of batches. Any later pass must bring the same ones as the first."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches
        self._first_pass: Iterator[Part] | None = self._numbered()
        self._ahead: list[Part] = []
        self._prints: list[int] = []

    def peek(self) -> Iterator[Part]:
        """Look at the first parts without using them up."""
        yield from list(self._ahead)
        for part in self._first_pass or ():
            self._ahead.append(part)
            yield part

    def parts(self) -> Iterator[Part]:
        if self._first_pass is not None:
            first, self._first_pass, self._ahead = chain(self._ahead, self._first_pass), None, []
            for part in first:
                self._prints.append(_fingerprint(part.content))
                yield part
            return
        expected = iter(self._prints)
        for part in self._numbered():
            if _fingerprint(part.content) != next(expected, None):
                raise _not_repeatable("gave different batches: it may shuffle or augment them")
            yield part
        if next(expected, None) is not None:
            raise _not_repeatable("ran out: a generator can be read only once")

    def _numbered(self) -> Iterator[Part]:
        start = 0
        for batch in self.batches:
            if (first := next(arrays_in(batch), None)) is None:
                raise InputError(
                    f"A batch is a {type(batch).__name__}. Give tensors, or dictionaries."
                )
            size = len(batch if isinstance(first, str) and isinstance(batch, list) else first)
            if isinstance(batch, Mapping) and isinstance(first, str):
                size = len(next(iter(batch.values())))
            yield Part(batch, start + np.arange(size))
            start += size

    def describe(self, example: int) -> str:
        return f"example {example}"


def _fingerprint(batch: Any) -> int:
    checksum = 0
    for value in arrays_in(batch):
        data = value.encode() if isinstance(value, str) else to_numpy(value, "A batch").tobytes()
        checksum = zlib.crc32(data, checksum)
    return checksum


def _not_repeatable(what: str) -> InputError:
    return InputError(
        f"This comparison needs a second pass over the inputs, but the loader {what}. "
        "Pass list(loader), or raise memory so that one pass is enough."
    )


def open_image(image: Any) -> Any:
    from PIL import Image, ImageOps

    if not isinstance(image, Path):
        return image.convert("RGB")
    try:
        with Image.open(image) as opened:
            return ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {image} ({error}). Remove it.") from None


def open_examples(inputs: Any, column: str | None) -> Listed | Streamed:
    if inputs is None:
        raise InputError(
            "Models need inputs to run on: a text file, a folder of images or a loader."
        )
    if isinstance(inputs, str | PathLike):
        path = Path(inputs)
        return _images(path) if path.is_dir() else Listed(read_texts(path, column))
    if getattr(getattr(inputs, "dtype", None), "kind", "f") in "OUT":
        inputs = list(inputs)  # a pandas column of texts, say
    if hasattr(inputs, "shape") or isinstance(inputs, Mapping) or _is_x_and_y(inputs):
        return Listed(inputs)
    if isinstance(inputs, Sequence) and len(inputs) and all(_is_example(each) for each in inputs):
        return Listed(list(inputs))
    if not isinstance(inputs, Iterable):
        raise InputError(f"Cannot take batches from a {type(inputs).__name__}. Use a DataLoader.")
    return Streamed(inputs)


def _is_example(value: Any) -> bool:
    return isinstance(value, str | Path) or hasattr(value, "convert")


def _is_x_and_y(inputs: Any) -> bool:
    pair = (
        isinstance(inputs, tuple) and len(inputs) == 2 and all(hasattr(x, "shape") for x in inputs)
    )
    return pair and inputs[0].ndim > inputs[1].ndim


def _images(folder: Path) -> Listed:
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_ENDINGS
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise InputError(f"{folder} has no images. These are read: {', '.join(IMAGE_ENDINGS)}.")
    return Listed(sorted(found, key=lambda path: natural(str(path))), folder)
