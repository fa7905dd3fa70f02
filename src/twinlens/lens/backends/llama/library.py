"""llama.cpp's C interface: the calls that its binding leaves out, and its models and contexts."""

import ctypes as c
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import llama_cpp as llama
from llama_cpp._ggml import libggml

from twinlens.errors import InputError
from twinlens.support.cores import threads

STEP_TOKENS = 512
"""How many tokens of a text are run at once, as in llama.cpp's own programs."""
_ERROR_LEVEL = 4
"""`GGML_LOG_LEVEL_ERROR`."""

Output = Literal["logits", "states", "embedding"]
"""What a context is made to give. For states alone, it leaves out the output layer."""


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """One of ggml's functions, with its types."""
    return c.CFUNCTYPE(result, *arguments)((name, libggml))


tensor_name = ggml("ggml_get_name", c.c_char_p, c.c_void_p)


@contextmanager
def calling() -> Iterator[list[str]]:
    """For any call that logs or calls back. The log is silenced, and its errors are given."""
    errors: list[str] = []

    def note(level: int, text: bytes, _: object) -> None:
        if level == _ERROR_LEVEL:
            errors.append(text.decode(errors="replace").strip())

    ours, theirs, their_data = (
        llama.llama_log_callback(note),
        llama.llama_log_callback(),
        c.c_void_p(),
    )
    llama.llama_log_get(c.byref(theirs), c.byref(their_data))
    with _interrupts_put_off():
        llama.llama_log_set(ours, None)
        try:
            yield errors
        finally:
            llama.llama_log_set(theirs, their_data)


@contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """An exception inside a callback is lost, so Ctrl-C takes effect when the call returns."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])


def unreadable(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is not a model that this llama.cpp knows. Convert or download it "
        f"again. ({reason})"
    )


def _reason(errors: list[str]) -> str:
    """The first error is the cause. It begins with the name of a function."""
    return errors[0].partition(": ")[2][:200] if errors else "it gave no reason"


def _free(free: Callable[[int], None], pointer: int, *kept_until_then: object) -> None:
    with calling():
        free(pointer)


class Model:
    """It runs on the processor, whatever the binding was built for."""

    def __init__(self, path: Path, part: Literal["tokeniser", "shapes", "weights"]) -> None:
        """Each `part` includes those before it."""
        self.path = path
        options = llama.llama_model_default_params()
        options.n_gpu_layers, options.vocab_only = 0, part == "tokeniser"
        if part != "weights":
            options.no_alloc, options.load_mode = True, llama.LLAMA_LOAD_MODE_NONE
        with calling() as errors:
            llama.llama_backend_init()
            self.pointer = llama.llama_model_load_from_file(os.fsencode(path), options)
        if not self.pointer:
            _raise_if_out_of_memory(errors)
            raise unreadable(path, _reason(errors))
        weakref.finalize(self, _free, llama.llama_model_free, self.pointer)
        self.vocabulary = llama.llama_model_get_vocab(self.pointer)


class Context:
    """Room for one text of up to `length` tokens, of which `step` are run at once."""

    def __init__(
        self,
        model: Model,
        output: Output,
        length: int,
        step: int,
        cache_type: str | None,
        callback: Any = None,
    ) -> None:
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = length, step, step
        options.n_threads = options.n_threads_batch = threads()
        options.op_offload = options.offload_kqv = False
        options.embeddings = output != "logits"
        if output == "states":  # a context that pools has no output layer in its graph
            options.pooling_type = llama.LLAMA_POOLING_TYPE_LAST
        if cache_type:
            options.type_k = options.type_v = type_number(cache_type)
        if callback:
            options.cb_eval = callback
        with calling() as errors:
            self.pointer = llama.llama_init_from_model(model.pointer, options)
        if not self.pointer:
            _raise_if_out_of_memory(errors)
            if cache_type:
                raise InputError(
                    f"llama.cpp cannot run {model.path} with a cache of type {cache_type}. Choose "
                    f"another. ({_reason(errors)})"
                )
            raise unreadable(model.path, _reason(errors))
        weakref.finalize(self, _free, llama.llama_free, self.pointer, model, callback)


def type_number(name: str) -> int:
    name_of = ggml("ggml_type_name", c.c_char_p, c.c_int)
    return next(n for n in range(llama.GGML_TYPE_COUNT) if name_of(n) == name.encode())


def _raise_if_out_of_memory(errors: list[str]) -> None:
    if any("to allocate" in error or "bad_alloc" in error for error in errors):
        raise MemoryError(_reason(errors))
