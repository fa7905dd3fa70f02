"""A GGUF file's weight matrices, each applied by ggml, and the types that they could be given."""

import ctypes as c
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from twinlens.lens.backends.llama.head import multiplied
from twinlens.lens.backends.llama.header import Header, Tensor
from twinlens.lens.backends.llama.library import ggml, type_number
from twinlens.lens.backends.matrices import Matrix, Original, Precision
from twinlens.support.extras import require

_TOKENS, _OUTPUT = "token_embd.weight", "output.weight"
_OWN_OPTIONS = {_TOKENS: "--token-embedding-type", _OUTPUT: "--output-tensor-type"}
_TYPES_BY_BLOCK = {
    256: ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0", "f16"),
    32: ("q4_0", "q5_0", "q8_0", "f16"),
    1: ("f16",),
}
"""Those that a matrix can take, by what the length of its rows is a multiple of."""
_HEADS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}
_row_bytes = ggml("ggml_row_size", c.c_size_t, c.c_int, c.c_int64)


def matrices_of(header: Header, originals: Mapping[str, Original]) -> dict[str, Matrix]:
    """They are paired by the table of names that llama.cpp's converter uses."""
    gguf = require("gguf", "gguf", "Pairing a GGUF file's matrices")
    architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if header.architecture not in architectures:
        return {}
    names = gguf.get_tensor_name_map(
        architectures[header.architecture], header.setting("block_count")
    )
    found = {}
    for path, original in originals.items():
        spellings = path, path.partition(".")[2], f"model.{path}"
        name = f"{next(filter(None, map(names.get_name, spellings)), '')}.weight"
        name = _TOKENS if name == _OUTPUT and name not in header.tensors else name
        rows, length = original[:2] if original.is_table else original[1::-1]
        if not (original.is_plain and (tensor := header.tensors.get(name))):
            continue
        if tensor.size == rows * _row_bytes(tensor.ggml_type, length):
            found[path] = Matrix(
                name,
                partial(
                    _looked_up if original.is_table else multiplied,
                    weight=tensor.mapped().reshape(rows, -1),
                    ggml_type=tensor.ggml_type,
                ),
                list(_precisions(tensor, rows, length)),
                other_order=_halves_apart(header, name, rows),
            )
    return found


def _looked_up(ids: np.ndarray, weight: np.ndarray, ggml_type: int) -> np.ndarray:
    gguf = require("gguf", "gguf", "Reading a GGUF file's embeddings")
    return np.array(gguf.dequantize(np.array(weight[ids]), gguf.GGMLQuantizationType(ggml_type)))


def _halves_apart(header: Header, name: str, rows: int) -> np.ndarray | None:
    """For some architectures llama.cpp rotates neighbouring features, where transformers rotates
    the two halves of a head, and the converter reorders the queries and the keys to suit."""
    if (setting := _HEADS.get(name.split(".")[-2])) is None:
        return None
    heads = header.setting(setting) or header.setting(_HEADS["attn_q"])
    if not heads or rows % (2 * heads):
        return None
    return np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).ravel()


def _precisions(tensor: Tensor, rows: int, length: int) -> Iterator[Precision]:
    """Each further bit for a weight halves the error of its rounding."""
    block = next(block for block in _TYPES_BY_BLOCK if length % block == 0)
    for name in _TYPES_BY_BLOCK[block]:
        if (added := rows * _row_bytes(type_number(name), length) - tensor.size) > 0:
            yield Precision(name.lower(), added, 2 ** (-8 * added / (rows * length)))


def quantize_options(types: Mapping[str, str]) -> str:
    """`--tensor-type` takes a regular expression, so one names a kind of matrix in many blocks."""
    options, blocks = [], defaultdict(list)
    for name, kind in types.items():
        if name in _OWN_OPTIONS:
            options += [_OWN_OPTIONS[name], kind]
        elif in_a_block := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            blocks[in_a_block[2], kind].append(int(in_a_block[1]))
        else:
            options += ["--tensor-type", f"^{re.escape(name)}={kind}"]
    for (rest, kind), numbers in sorted(blocks.items()):
        among = "|".join(map(str, sorted(numbers)))
        options += ["--tensor-type", rf"blk\.({among})\.{re.escape(rest)}={kind}"]
    return shlex.join(options)
