"""The examples that models are run on, in parts small enough for one forward pass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, counted, listing
from twinlens.lens.backends.batches import (
    as_texts,
    columns_of,
    fingerprint,
    is_raw,
    is_texts,
    rows_of,
    size_of,
)
from twinlens.lens.backends.random_state import with_own_draws
from twinlens.lens.io.chat_forms import are_chats, is_empty
from twinlens.lens.io.chats import Completion
from twinlens.lens.io.images import images_in
from twinlens.lens.io.texts import read_texts
from twinlens.lens.notes import Notes
from twinlens.lens.source import Shared
from twinlens.support.text import TextFile, encodable

_KEPT_EXAMPLES = 64


@dataclass(frozen=True, eq=False)
class Part:
    content: Any
    numbers: np.ndarray
    """Which examples these are, counting from 0."""
    origins: np.ndarray
    """Their numbers among all the inputs, if these examples are a sample of them."""

    def some(self, places: np.ndarray | slice, content: Any) -> "Part":
        return Part(content, self.numbers[places], self.origins[places])


class Listed:
    """Examples that can be taken in any order: texts, images, or the rows of one tensor."""

    def __init__(self, items: Any, folder: Path | None = None, skipped: Sequence[int] = ()) -> None:
        """`skipped` are the numbers of the user's rows that were empty, and are not among them."""
        self.items, self._folder, self.count = items, folder, size_of(items)
        if len(lengths := {len(column) for column in columns_of(items)}) > 1:
            raise InputError(
                f"The parts of the inputs have {listing(lengths)} rows. Make them equal; or if "
                "they are different sets of inputs, pass them as input_sets."
            )
        self.origins = np.arange(self.count)
        self.skipped = list(skipped)
        self.rows = np.delete(np.arange(self.count + len(skipped)), self.skipped)
        """Each one's number among the user's rows."""
        self.texts: list[str] | None = items if is_texts(items) else None
        self.images = isinstance(items, list) and not self.texts
        self.are_files = self.images and isinstance(items[0], Path)
        self.in_a_folder = folder is not None
        self.part_size = 8 if self.images else 64
        self.part_tokens = 384
        """Texts are run this many tokens at a time, padding included."""

    def take(self, numbers: np.ndarray) -> Part:
        return Part(rows_of(self.items, numbers), numbers, self.origins[numbers])

    def parts(self) -> Iterator[Part]:
        for start in range(0, self.count, self.part_size):
            yield self.take(np.arange(start, min(start + self.part_size, self.count)))

    def subset(self, numbers: np.ndarray) -> "Listed":
        chosen = Listed(self.take(numbers).content, self._folder)
        chosen.part_size, chosen.origins = self.part_size, self.origins[numbers]
        return chosen

    def describe(self, example: int) -> str:
        item = self.items[example] if isinstance(self.items, list) else None
        if isinstance(item, Path):
            return encodable(str(item.relative_to(self._folder) if self._folder else item))
        return item if isinstance(item, str) else f"example {example}"


class Streamed:
    """A loader or generator of batches. Only a list of them is ever read twice."""

    def __init__(
        self,
        batches: Iterable[Any],
        listed: Listed | None = None,
        origins: np.ndarray | None = None,
    ) -> None:
        """`listed` is the same examples, if the batches were cut from a list. `origins` are their
        numbers among all the inputs, if they are a sample."""
        self.batches, self._listed, self._origins = batches, listed, origins
        self.texts = listed.texts if listed else None
        self._first_pass: Iterator[Part] | None = self._numbered()
        self._ahead: list[Part] = []
        self.prints: list[int] = []
        """Of each batch, if the loader may shuffle."""

    def peek(self) -> Iterator[Part]:
        """Look at the first parts without using them up."""
        yield from list(self._ahead)
        for part in self._first_pass or ():
            self._ahead.append(part)
            yield part

    def parts(self) -> Iterator[Part]:
        parts = chain(self._ahead, self._first_pass) if self._first_pass else self._numbered()
        self._first_pass, self._ahead = None, []
        for part in parts:
            if self.may_shuffle:
                self.prints.append(fingerprint(part.content))
            yield part

    def revisitable(self) -> Iterator[Part]:
        """All the parts, if they are in memory in any case. Of a loader, only the first few."""
        for part in self.peek():
            yield part
            if part.numbers[-1] + 1 >= _KEPT_EXAMPLES and not isinstance(self.batches, Sequence):
                return

    def _numbered(self) -> Iterator[Part]:
        start, collate = 0, getattr(self.batches, "collate_fn", None)
        by_column = getattr(collate, "__name__", "") == "default_collate"
        for given in with_own_draws(self.batches):
            batch = given if by_column else as_texts(given)
            if is_texts(batch) and "" in batch and not is_texts(given):
                raise InputError("A batch holds an empty chat. Give all the chats as one list.")
            if size := size_of(batch):
                numbers = start + np.arange(size)
                yield Part(
                    batch, numbers, numbers if self._origins is None else self._origins[numbers]
                )
            start += size

    @property
    def may_shuffle(self) -> bool:
        """Whether it is a PyTorch loader with a sampler that does not simply count."""
        batching = getattr(self.batches, "batch_sampler", None)
        sampler = getattr(batching, "sampler", batching) or getattr(self.batches, "sampler", None)
        plain = ("NoneType", "SequentialSampler", "_InfiniteConstantSampler")
        return type(sampler).__name__ not in plain

    @property
    def count(self) -> int | None:
        """How many examples there are, if that can be known without using them up."""
        if self._listed:
            return self._listed.count
        if isinstance(self.batches, Sequence):
            return sum(map(size_of, self.batches))
        dataset = getattr(self.batches, "dataset", None)
        return len(dataset) if isinstance(dataset, Sized) else None

    def describe(self, example: int) -> str:
        if self._listed:
            return self._listed.describe(example)
        return self.texts[example] if self.texts else f"example {example}"


def open_examples(inputs: Any, shared: Shared, notes: Notes) -> Listed | Streamed:
    examples = _opened(inputs, shared, notes)
    if isinstance(examples, Listed) and examples.skipped:
        notes.say(f"{counted(len(examples.skipped), 'empty row')} skipped")
    return examples


def _opened(inputs: Any, shared: Shared, notes: Notes) -> Listed | Streamed:
    if inputs is None:
        raise InputError(
            "Models need inputs to run on: a text file, a folder of images or a loader."
        )
    if isinstance(inputs, Listed | Streamed):  # a record's
        return inputs
    if isinstance(inputs, TextFile):
        if (path := inputs.path).is_dir():
            return Listed(images_in(path), path)
        return _without_empty_rows(read_texts(inputs, shared.column, notes), shared)
    if hasattr(inputs, "toarray"):
        raise InputError("The inputs are a sparse matrix. Convert it with .toarray().")
    if isinstance(inputs, Sequence | Mapping) and not inputs:
        raise InputError("The inputs are empty. Give some examples.")
    of_objects = getattr(getattr(inputs, "dtype", None), "kind", "f") in "OUT"
    if isinstance(inputs, pd.DataFrame) and are_chats(_rows_of_a_frame(inputs)):
        inputs = list(_rows_of_a_frame(inputs))
    elif of_objects or (hasattr(inputs, "column_names") and are_chats(inputs)):
        inputs = list(inputs)  # a pandas column of texts, say, or a data set of chats
    inputs = as_texts(inputs)
    if isinstance(inputs, Sequence) and any(isinstance(each, str) for each in inputs):
        for number, each in enumerate(inputs):
            if not (isinstance(each, str) or is_empty(each)):
                raise InputError(f"Input {number} is {each!r}, not text. Remove it.")
        return _without_empty_rows(inputs, shared)
    if is_raw(inputs):
        return Listed(list(inputs))
    if _is_x_and_y(inputs):
        return Listed(tuple(inputs))
    if hasattr(inputs, "shape") or isinstance(inputs, Mapping):
        return Listed(inputs)
    if not isinstance(inputs, Iterable):
        raise InputError(f"Cannot take batches from a {type(inputs).__name__}. Use a DataLoader.")
    return Streamed(inputs)


def _rows_of_a_frame(frame: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    return (dict(zip(frame, row, strict=True)) for row in frame.itertuples(index=False, name=None))


def _without_empty_rows(texts: Sequence[Any], shared: Shared) -> Listed:
    """A prompt with no completion has nothing to score, unless one is to be generated."""
    kept, skipped = [], []
    for number, text in enumerate(texts):
        scored = text.completion if isinstance(text, Completion) and not shared.generate else text
        if is_empty(scored):
            skipped.append(number)
        else:
            kept.append(text)
    if not kept:
        raise InputError("Every row of the inputs is empty. Give some texts or chats.")
    return Listed(kept, skipped=skipped)


def _is_x_and_y(inputs: Any) -> bool:
    pair = isinstance(inputs, list | tuple) and len(inputs) == 2
    return pair and getattr(inputs[0], "ndim", 0) > getattr(inputs[1], "ndim", 9)


def first_examples(examples: Listed | Streamed, images: int) -> Any:
    """Of texts, short ones of different lengths: they are quick, and have padding."""
    if isinstance(examples, Streamed):
        for part in islice(examples.peek(), 1):
            return part.content
        raise InputError("The inputs are empty. If they come from a generator, it may be used up.")
    numbers = np.arange(min(examples.count, images if examples.images else 64))
    if examples.texts:
        numbers = np.argsort(
            [len(examples.items[number].split()) for number in numbers], kind="stable"
        )
        numbers = numbers[[len(numbers) // 2, len(numbers) // 4, 0]]
    if not len(numbers):
        raise InputError("The inputs are empty. Give some examples.")
    return examples.take(numbers).content
