"""An export's weight matrices. Each is run by itself, with the rounding that lies around it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from twinlens.lens.backends.matrices import Matrix, Original, Precision, same_module
from twinlens.lens.backends.onnx.graph import Graph, Node
from twinlens.lens.backends.onnx.modules import module_paths
from twinlens.lens.backends.onnx.sessions import Sessions

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "MatMulNBits", "QLinearMatMul")
_LOOKUPS = ("Gather", "GatherBlockQuantized")
_ROUNDING = ("DynamicQuantizeLinear", "QuantizeLinear", "DequantizeLinear", "Cast")
_FLOAT_BYTES = 4
_ADDED_BY_A_QUANTISER = re.compile(r"_(quant|Q\d)$")


class _Span(NamedTuple):
    """The part of a graph that is one matrix: from values that are not rounded to the next such."""

    node: Node
    given: str
    result: str


def matrices_of(sessions: Sessions, originals: Mapping[str, Original]) -> dict[str, Matrix]:
    """They are paired by the module that each node came from."""
    graph = sessions.graph
    spans: dict[str, list[_Span]] = {}
    for span in _spans(graph):
        for path in module_paths(span.node, span.result)[-1:]:
            spans.setdefault(path, []).append(span)
    paths, model, found = list(spans), graph.load(), {}
    for name, original in originals.items():
        own = spans.get(same_module(name, paths) or "", [])
        if (
            not original.is_plain
            or len(own) != 1
            or original.is_table != (own[0].node.op in _LOOKUPS)
        ):
            continue
        node = own[0].node
        part = _Part(sessions, model, own[0])
        added = _FLOAT_BYTES * original.inputs * original.outputs - part.size
        is_quantised = added > _FLOAT_BYTES * original.inputs * original.outputs / 2
        found[name] = Matrix(
            _ADDED_BY_A_QUANTISER.sub("", node.name),
            part,
            [Precision("float32", added, 0)] if is_quantised else [],
            by_example=True,
            has_bias=node.op == "Gemm" and len(node.inputs) > 2,
        )
    return found


def _spans(graph: Graph) -> Iterator[_Span]:
    for node in graph.nodes:
        if node.op in _PRODUCTS and node.inputs[1] not in graph.varying:
            yield _Span(node, _before_rounding(graph, node.inputs[0]), _after_scaling(graph, node))
        elif node.op in _LOOKUPS and node.inputs[0] not in graph.varying:
            yield _Span(node, node.inputs[1], _after_scaling(graph, node))


def _before_rounding(graph: Graph, value: str) -> str:
    while value in graph.producers and graph.producers[value].op in _ROUNDING:
        value = graph.producers[value].inputs[0]
    return value


def _after_scaling(graph: Graph, node: Node) -> str:
    """A product of integers is cast, and multiplied by its factors' scales."""
    value, scaled = node.outputs[0], node.op != "MatMulInteger"
    while len(following := graph.consumers[value]) == 1:
        is_the_scaling = following[0].op == "Mul" and not scaled
        if not (is_the_scaling or following[0].op in _ROUNDING[1:]):
            break
        value, scaled = following[0].outputs[0], scaled or is_the_scaling
    return value


class _Part:
    """Its session is made at the first call, when the type of its input is known."""

    def __init__(self, sessions: Sessions, model: Any, span: _Span) -> None:
        self._sessions, self._model, self._span = sessions, model, span
        self._session: Any = None
        graph = sessions.graph
        inside = graph.ancestors([span.result], graph.producers.keys() - {span.given})
        used = {name for value in inside for name in graph.producers[value].inputs}
        self.size = sum(_stored_bytes(x) for x in model.graph.initializer if x.name in used)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        given, result = self._span.given, self._span.result
        shape = x.shape[:-1] if x.dtype.kind == "f" else x.shape
        x = x.reshape(-1, x.shape[-1]) if x.dtype.kind == "f" else x.ravel()
        if self._session is None:
            self._session = self._sessions.open_part(self._model, result, {given: x})
        try:
            (y,) = self._session.run([result], {given: x})
        except Exception as error:  # its own errors share no class
            raise RuntimeError(str(error)) from None
        return np.asarray(y, np.float32).reshape(*shape, -1)


def _stored_bytes(tensor: Any) -> int:
    outside = (int(entry.value) for entry in tensor.external_data if entry.key == "length")
    return next(outside, None) or int(tensor.ByteSize())
