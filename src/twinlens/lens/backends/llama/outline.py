"""What kind of model a GGUF file holds, and which nodes of its graph are its hidden states.

llama.cpp aborts on many a faulty file. So it first opens each in another process, which runs this
module: it builds the graph without reading any weight, and prints the outline.
"""

import ctypes as c
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import llama_cpp as llama

from twinlens.errors import Failure, InputError
from twinlens.lens.backends.llama.header import Header
from twinlens.lens.backends.llama.library import (
    STEP_TOKENS,
    Context,
    Model,
    calling,
    ggml,
    tensor_name,
    unreadable,
)

Node = tuple[str, int]
"""A label, and how many nodes with that label come before it."""

_EMBEDDINGS = ("embd", "inp_embd", "inp_scaled", "inpL", "embd_norm", "inp_norm", "inp_norm-0")
"""Of these, the last in a graph is what its first block is given."""
_FINAL_STATES = ("result_norm", "result_embd", "final_norm_out")
_BLOCK_OUTPUT = r"l_out-(\d+)"
_BERT_BLOCK_OUTPUT = r"after norm_w-(\d+)"
"""A block of BERT ends by adding the bias of a norm, in a node that has no name."""
_WITHOUT_EMBEDDINGS = ("mamba",)
"""In transformers, their hidden states begin with the output of the first block."""
_POOLINGS = {
    llama.LLAMA_POOLING_TYPE_MEAN: "mean",
    llama.LLAMA_POOLING_TYPE_CLS: "cls",
    llama.LLAMA_POOLING_TYPE_LAST: "lasttoken",
}
"""By the names that sentence-transformers gives them."""
_TRIAL_TEXT, _TRIAL_TOKENS = "a é\x01 中🙂".encode(), 3
_REFUSED = 3
"""The other process's status, when what it printed is a message for the user."""


@dataclass(frozen=True)
class Outline:
    width: int
    blocks: int
    states: dict[str, Node]
    """Those of `hidden.0` to `hidden.{blocks}` that the graph names."""
    predicts: bool
    """Whether it is a language model. Otherwise it embeds."""
    pooling: str | None
    embedding_width: int
    max_tokens: int
    rotary: bool


class NodeLabels:
    """Tells one run's nodes apart, in their order, in a way that holds for any number of tokens."""

    def __init__(self) -> None:
        self._previous = ""
        self._seen: Counter[str] = Counter()

    def next(self, tensor: int) -> Node:
        name = tensor_name(tensor).decode(errors="replace")
        label = f"after {self._previous}" if name.startswith("node_") else name
        self._previous, earlier = name, self._seen[label]
        self._seen[label] = earlier + 1
        return label, earlier


def outline_of(paths: list[Path], cache_type: str | None) -> Outline:
    """`paths` are a file's parts."""
    versions = tuple((path.stat().st_mtime_ns, path.stat().st_size) for path in paths)
    return _from_another_process(paths[0], cache_type, versions)


@lru_cache(maxsize=32)
def _from_another_process(path: Path, cache_type: str | None, versions: object) -> Outline:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, path, cache_type or ""],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "GGML_NO_BACKTRACE": "1"},
        capture_output=True,
        check=False,
    )
    said = (done.stderr.decode(errors="replace").strip() or "it crashed").splitlines()[-1]
    if done.returncode == _REFUSED:
        raise InputError(json.loads(done.stdout))
    if done.returncode in (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGFPE):
        raise unreadable(path, re.sub(r"^\S+:\d+: ", "", said).strip()[:200])
    if done.returncode:
        raise Failure(f"llama.cpp could not be tried on {path}. ({said[:200]})")
    found = json.loads(done.stdout)
    return Outline(**found | {"states": {name: tuple(x) for name, x in found["states"].items()}})


def _inspected(path: Path, cache_type: str | None) -> Outline:
    model = Model(path, "shapes")
    if llama.llama_model_has_encoder(model.pointer) or llama.llama_model_is_diffusion(
        model.pointer
    ):
        raise _unsupported(path, "an encoder-decoder, a draft model or a diffusion model")
    if llama.llama_vocab_type(model.vocabulary) == llama.LLAMA_VOCAB_TYPE_NONE:
        raise _unsupported(path, "a model with no tokeniser")
    with calling():
        llama.llama_tokenize(model.vocabulary, _TRIAL_TEXT, len(_TRIAL_TEXT), None, 0, True, True)

    context = Context(model, "logits", STEP_TOKENS, STEP_TOKENS, cache_type)
    if (pooling := llama.llama_pooling_type(context.pointer)) == llama.LLAMA_POOLING_TYPE_RANK:
        raise _unsupported(path, "a reranker or a classifier")
    width, blocks = (
        llama.llama_model_n_embd(model.pointer),
        llama.llama_model_n_layer(model.pointer),
    )
    causal = llama.llama_get_causal_attn(context.pointer)
    causal = causal and bool(llama.llama_get_memory(context.pointer))
    architecture = Header.of([path]).architecture
    states = _states(_nodes_of_width(context, width), blocks, architecture, causal=causal)
    if not (causal or states or pooling in _POOLINGS):
        raise _unsupported(path, "an encoder with no pooling, whose layers have no names")
    return Outline(
        width=width,
        blocks=blocks,
        states=states,
        predicts=causal and pooling not in _POOLINGS,
        pooling=_POOLINGS.get(pooling),
        embedding_width=llama.llama_model_n_embd_out(model.pointer),
        max_tokens=llama.llama_model_n_ctx_train(model.pointer),
        rotary=llama.llama_model_rope_type(model.pointer) != llama.LLAMA_ROPE_TYPE_NONE,
    )


def _unsupported(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} holds {kind}. Give a GGUF file of a causal language model or an embedding model."
    )


def _nodes_of_width(context: Context, width: int) -> list[Node]:
    """Those that hold one such vector for each token, in the order in which they are computed."""
    # The binding leaves out llama_graph_reserve, which has a C++ name.
    reserve = c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.c_uint32, c.c_uint32, c.c_uint32)(
        ("_Z19llama_graph_reserveP13llama_contextjjj", llama.llama_cpp._lib)
    )
    with calling():
        graph = reserve(context.pointer, _TRIAL_TOKENS, 1, _TRIAL_TOKENS)
    node_at = ggml("ggml_graph_node", c.c_void_p, c.c_void_p, c.c_int)
    rows, values = (ggml(name, c.c_int64, c.c_void_p) for name in ("ggml_nrows", "ggml_nelements"))
    is_contiguous = ggml("ggml_is_contiguous", c.c_bool, c.c_void_p)
    labels, found = NodeLabels(), []
    for number in range(ggml("ggml_graph_n_nodes", c.c_int, c.c_void_p)(graph)):
        tensor = node_at(graph, number)
        node = labels.next(tensor)
        fits = (rows(tensor), values(tensor)) == (_TRIAL_TOKENS, _TRIAL_TOKENS * width)
        if fits and is_contiguous(tensor):
            found.append(node)
    return found


def _states(nodes: list[Node], blocks: int, architecture: str, *, causal: bool) -> dict[str, Node]:
    """As in transformers, the last state is not the last block's, but follows the final norm."""
    named = causal or any(re.fullmatch(_BLOCK_OUTPUT, label) for label, _ in nodes)
    first_output = 0 if architecture in _WITHOUT_EMBEDDINGS else 1
    found = {}
    for node in nodes:
        block = re.fullmatch(_BLOCK_OUTPUT if named else _BERT_BLOCK_OUTPUT, node[0])
        if node[0] in _EMBEDDINGS and first_output:
            found[0] = node
        elif node[0] in _FINAL_STATES:
            found[blocks] = node
        elif block and int(block[1]) + first_output < blocks:
            found[int(block[1]) + first_output] = node
    return {f"hidden.{number}": found[number] for number in sorted(found)}


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(_inspected(Path(sys.argv[1]), sys.argv[2] or None))))
    except InputError as error:
        print(json.dumps(str(error)))
        sys.exit(_REFUSED)
