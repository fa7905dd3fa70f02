"""A GGUF file's output layer, apart from the model, so that logits can be made in slices.

ggml multiplies by the weights as they are stored, so the inputs are rounded as llama.cpp rounds
them. The weights stay in their file.
"""

import ctypes as c
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinlens.lens.backends.llama.header import FLOAT32, Header
from twinlens.lens.backends.llama.library import ggml
from twinlens.lens.io.binary_readers import mapped_safetensors
from twinlens.support.cores import threads
from twinlens.support.files import write_whole

_POINTER = c.c_void_p
_GRAPH_BYTES = 2**20
_ALIGNMENT = 64


class _Options(c.Structure):
    _fields_ = (("size", c.c_size_t), ("buffer", _POINTER), ("no_alloc", c.c_bool))


@dataclass(frozen=True, eq=False)
class GgufHead:
    """A `Head`: cap · tanh(scale · (x Wᵀ + b) / cap), or the same with no cap."""

    weight: np.ndarray
    """Classes × bytes."""
    ggml_type: int
    bias: np.ndarray | None
    scale: float
    cap: float | None

    @staticmethod
    def candidates(header: Header, classes: int, width: int) -> Iterator["GgufHead"]:
        """Some architectures multiply by their `logit_scale`, and some divide. Whoever uses one of
        these must check it against the model's logits."""
        tensor = header.tensors.get("output.weight") or header.tensors.get("token_embd.weight")
        row_bytes = ggml("ggml_row_size", c.c_size_t, c.c_int, c.c_int64)
        if tensor is None or tensor.size != classes * row_bytes(tensor.ggml_type, width):
            return
        weight, bias = tensor.mapped().reshape(classes, -1), header.floats("output.bias")
        scale, cap = header.setting("logit_scale") or 1, header.setting("final_logit_softcapping")
        for each in dict.fromkeys([scale, 1 / scale]):
            yield GgufHead(weight, tensor.ggml_type, bias, each, cap)

    def save(self, path: Path) -> dict[str, Any]:
        """It gives what `load` needs besides the file."""
        bias = {} if self.bias is None else {"bias": self.bias}
        write_whole(path, safetensors.numpy.save({"weight": np.asarray(self.weight)} | bias))
        return {"ggml_type": self.ggml_type, "scale": self.scale, "cap": self.cap}

    @staticmethod
    def load(path: Path, saved: Mapping[str, Any]) -> "GgufHead":
        found = mapped_safetensors(path)
        return GgufHead(
            found["weight"], saved["ggml_type"], found.get("bias"), saved["scale"], saved["cap"]
        )

    def __call__(self, states: np.ndarray) -> np.ndarray:
        logits = multiplied(states, self.weight, self.ggml_type)
        if self.bias is not None:
            logits += self.bias
        if self.scale != 1:
            logits *= self.scale
        if self.cap:
            logits /= self.cap
            np.tanh(logits, out=logits)
            logits *= self.cap
        return logits


def multiplied(x: np.ndarray, weight: np.ndarray, ggml_type: int) -> np.ndarray:
    """x Wᵀ, for a weight that is given as its rows' bytes."""
    out = np.empty((len(x), len(weight)), np.float32)
    if len(x):
        _multiply(np.ascontiguousarray(x, np.float32), weight, ggml_type, out)
    return out


def _multiply(x: np.ndarray, weight: np.ndarray, ggml_type: int, out: np.ndarray) -> None:
    """out = x Wᵀ. ggml works on the three arrays where they lie."""
    with ExitStack() as cleanup:

        def owned(pointer: int, free: str) -> int:
            cleanup.callback(ggml(free, None, _POINTER), pointer)
            return pointer

        def lay_over(tensor: int, array: np.ndarray) -> int:
            spare = array.ctypes.data % _ALIGNMENT  # a buffer must start on a boundary
            make = ggml("ggml_backend_cpu_buffer_from_ptr", _POINTER, _POINTER, c.c_size_t)
            buffer = make(array.ctypes.data - spare, array.nbytes + spare)
            place = ggml("ggml_backend_tensor_alloc", c.c_int, _POINTER, _POINTER, _POINTER)
            place(owned(buffer, "ggml_backend_buffer_free"), tensor, array.ctypes.data)
            return tensor

        options = _Options(_GRAPH_BYTES, None, no_alloc=True)
        context = owned(ggml("ggml_init", _POINTER, _Options)(options), "ggml_free")
        matrix = ggml("ggml_new_tensor_2d", _POINTER, _POINTER, c.c_int, c.c_int64, c.c_int64)
        weights = lay_over(matrix(context, ggml_type, x.shape[1], len(weight)), weight)
        inputs = lay_over(matrix(context, FLOAT32, x.shape[1], len(x)), x)
        product = ggml("ggml_mul_mat", _POINTER, _POINTER, _POINTER, _POINTER)
        result = lay_over(product(context, weights, inputs), out)
        graph = ggml("ggml_new_graph", _POINTER, _POINTER)(context)
        ggml("ggml_build_forward_expand", None, _POINTER, _POINTER)(graph, result)
        processor = owned(ggml("ggml_backend_cpu_init", _POINTER)(), "ggml_backend_free")
        ggml("ggml_backend_cpu_set_n_threads", None, _POINTER, c.c_int)(processor, threads())
        if ggml("ggml_backend_graph_compute", c.c_int, _POINTER, _POINTER)(processor, graph):
            raise MemoryError("ggml could not make the logits")
