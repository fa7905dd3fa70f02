"""Rows that are whitespace-separated words, which models with different tokenisers share."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool

from twinlens.lens.inputs.text import TextEncoder


class Words:
    def __init__(self, openings: Mapping[TextEncoder, int], *, drop_first: bool) -> None:
        """`openings` is how many of each model's first tokens are not scored."""
        self._models, self._openings, self._drop_first = list(openings), openings, drop_first
        self._starts: dict[str, int] = {}
        self._rows: dict[str, dict[TextEncoder, np.ndarray]] = {}

    def count(self, text: str) -> int:
        return int(self._rows_of(text)[self._models[0]].max(initial=-1)) + 1

    def start(self, text: str) -> int:
        """How many of its words come before the first that has a row."""
        self._rows_of(text)
        return self._starts[text]

    def members(self, model: TextEncoder, text: str) -> Bool[np.ndarray, "word token"]:
        return np.asarray(np.arange(self.count(text))[:, None] == self._rows_of(text)[model])

    def _rows_of(self, text: str) -> dict[TextEncoder, np.ndarray]:
        """Each token's row, or -1. A word has a row if every model reads to its end."""
        if text not in self._rows:
            ends = [word.end() for word in re.finditer(r"\S+", text)]
            kept, words = np.arange(len(ends)) >= self._drop_first, {}
            for model in self._models:
                every, read = _words_of(model, text, ends)
                scored = every[self._openings[model] : read]
                kept &= np.isin(np.arange(len(ends)), np.setdiff1d(scored, every[read:]))
                words[model] = every[:read]
            self._starts[text] = int(np.append(kept, True).argmax())
            rows = np.append(np.where(kept, kept.cumsum() - 1, -1), -1).astype(np.int32)
            self._rows[text] = {model: rows[own] for model, own in words.items()}
        return self._rows[text]


def _words_of(model: TextEncoder, text: str, ends: Sequence[int]) -> tuple[np.ndarray, int]:
    """Each token's word, or -1 if it is special or only space; and how many tokens are read."""
    spans = model.spans(text)
    lasts = [start + len(text[start:end].rstrip()) for start, end in spans]
    filled = [bool(text[start:end].strip()) for start, end in spans]
    words = np.where(filled, np.searchsorted(ends, lasts), -1).astype(np.int64)
    if len(words) <= model.limit:
        return words, len(words)
    closing = len(words) - len(np.trim_zeros(words + 1, "b"))  # these stay when a text is cut
    return words, model.limit - closing
