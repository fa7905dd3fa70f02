"""Running one text at a time through llama.cpp, while its hidden states are read and replaced."""

import ctypes as c
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import llama_cpp as llama
import numpy as np

from twinlens.lens.backends.llama.library import STEP_TOKENS, Context, Model, Output, calling, ggml
from twinlens.lens.backends.llama.outline import Node, NodeLabels, Outline

_LOGITS_AT_ONCE = 2**25
_read = ggml("ggml_backend_tensor_get", None, c.c_void_p, c.c_void_p, c.c_size_t, c.c_size_t)
_write = ggml("ggml_backend_tensor_set", None, c.c_void_p, c.c_void_p, c.c_size_t, c.c_size_t)
_bytes_in = ggml("ggml_nbytes", c.c_size_t, c.c_void_p)


class Tap(NamedTuple):
    """What is done at one hidden state. Both arrays are tokens × features, in C order."""

    values: np.ndarray
    """It is filled with what goes on to the next block."""
    replacement: np.ndarray | None
    """What goes on in place of the model's own values, wherever it is not NaN."""


class _Watcher:
    """llama.cpp asks it of each node whether that is wanted, and shows it those that are."""

    def __init__(self) -> None:
        self.watch({}, slice(0))

    def watch(self, taps: Mapping[Node, Tap], rows: slice) -> None:
        """For the next call, which runs these rows of a text."""
        self.left, self._rows, self._labels = dict(taps), rows, NodeLabels()

    def __call__(self, tensor: int, asking: bool, _: object) -> bool:
        if asking:
            if not self.left:
                return False
            self._node = self._labels.next(tensor)
            tap = self.left.get(self._node)
            return tap is not None and _bytes_in(tensor) == tap.values[self._rows].nbytes
        tap = self.left.pop(self._node)
        values = tap.values[self._rows]
        _read(tensor, values.ctypes.data, 0, values.nbytes)
        if tap.replacement is not None:
            replacement = tap.replacement[self._rows]
            np.copyto(values, replacement, where=~np.isnan(replacement))
            _write(tensor, values.ctypes.data, 0, values.nbytes)
        return True


class Runner:
    """It holds a file's weights, and one context."""

    def __init__(self, path: Path, outline: Outline, cache_type: str | None) -> None:
        self._model, self._outline, self._cache_type = Model(path, "weights"), outline, cache_type
        self._classes = llama.llama_vocab_n_tokens(self._model.vocabulary)
        self._watcher = _Watcher()
        self._callback = llama.ggml_backend_sched_eval_callback(self._watcher)
        self._context: Context | None = None
        self._made_for: tuple[Output, int] | None = None

    def begin(self, output: Output, tokens: int) -> None:
        """Empty the cache, for a text that will have at most so many tokens."""
        # Its size follows from this text alone, since LongRoPE picks its factors by that size.
        length = max(STEP_TOKENS, 1 << (tokens - 1).bit_length())
        if self._made_for != (output, length):
            self._step = STEP_TOKENS if self._outline.predicts else length
            if output == "logits":
                self._step = min(STEP_TOKENS, _LOGITS_AT_ONCE // self._classes)
            self._context = self._made_for = None  # so that two are never held
            self._context = Context(
                self._model, output, length, self._step, self._cache_type, self._callback
            )
            self._made_for = output, length
        if cache := llama.llama_get_memory(self._pointer):
            llama.llama_memory_clear(cache, False)

    @property
    def _pointer(self) -> int:
        assert self._context is not None
        return int(self._context.pointer)

    def steps(
        self, ids: np.ndarray, taps: Mapping[Node, Tap], *, every_token: bool
    ) -> Iterator[slice]:
        """Run these tokens after those so far, and give each step's rows once they are run. Without
        `every_token`, only the last of a step has outputs."""
        for start in range(0, len(ids), self._step):
            rows = slice(start, min(start + self._step, len(ids)))
            tokens = np.ascontiguousarray(ids[rows], np.int32)
            wanted = np.ones(len(tokens), np.int8)
            batch = llama.llama_batch_get_one(
                tokens.ctypes.data_as(c.POINTER(c.c_int32)), len(tokens)
            )
            if every_token:
                batch.logits = wanted.ctypes.data_as(c.POINTER(c.c_int8))
            self._watcher.watch(taps, rows)
            with calling() as errors:
                status = llama.llama_decode(self._pointer, batch)
            unseen = list(self._watcher.left)
            self._watcher.watch({}, rows)  # which lets go of the arrays
            if status:
                raise RuntimeError(errors[0] if errors else f"llama_decode gave {status}")
            if unseen:
                raise RuntimeError(f"llama.cpp did not compute {unseen[0][0]}")
            yield rows

    def logits(self, rows: slice) -> np.ndarray:
        """Of the latest step, in llama.cpp's own buffer, which the next step writes over."""
        shape = rows.stop - rows.start, self._classes
        return np.ctypeslib.as_array(llama.llama_get_logits(self._pointer), shape)

    def next_logits(self, ids: np.ndarray) -> np.ndarray:
        """Run these tokens after those so far, and give the logits at the last."""
        for _ in self.steps(ids, {}, every_token=False):
            pass
        last = llama.llama_get_logits_ith(self._pointer, -1)
        return np.ctypeslib.as_array(last, (self._classes,)).copy()

    def embedding(self) -> np.ndarray:
        """Of the latest text, scaled to length 1 as llama.cpp's server gives it."""
        pooled = llama.llama_get_embeddings_seq(self._pointer, 0)
        x = np.ctypeslib.as_array(pooled, (self._outline.embedding_width,))
        return np.asarray(x / (np.linalg.norm(x) or 1))
