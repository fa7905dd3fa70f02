"""An ONNX file's graph as plain data, without its weights; and copies that give inner values."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from graphlib import TopologicalSorter
from os.path import commonpath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twinlens.support.extras import require

CACHE_SWITCH = "use_cache_branch"
"""Of Optimum's merged decoders. It is one value for the whole batch."""
SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
"""onnxruntime's fusions of a residual sum with the normalisation after it."""
SUM_OUTPUT = 3
"""Of those, the output that is the sum itself."""
_NOT_ACTIVATIONS = (
    *("Shape", "Size", "ArgMax", "ArgMin"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
"""These give sizes, indices and masks, which go around the layers."""


class Node(NamedTuple):
    name: str
    op: str
    inputs: Sequence[str]
    """With any that its subgraphs take from outside."""
    outputs: Sequence[str]
    scopes: Sequence[str] | None
    """The paths of the PyTorch modules that it was in, if the dynamo exporter noted them."""


class Graph:
    def __init__(self, path: Path) -> None:
        self.path = path
        graph = self.load().graph
        stored = {each.name for each in graph.initializer}
        self.inputs: list[str] = [each.name for each in graph.input if each.name not in stored]
        self.nodes = _in_forward_order([_node(each) for each in graph.node])
        self.producers = {value: node for node in self.nodes for value in node.outputs if value}
        self.has_scopes = any(node.scopes is not None for node in self.nodes)

    def load(self) -> Any:
        """A new copy of the model. Weights that are in files of their own stay there."""
        onnx = require("onnx", "onnx", self.path)
        model = onnx.load(self.path, format="protobuf", load_external_data=False)
        _inline_branch_without_cache(model.graph, onnx)
        for node in model.graph.node:
            if node.op_type in SKIP_NORMS:
                node.output.extend([""] * (SUM_OUTPUT + 1 - len(node.output)))
                node.output[SUM_OUTPUT] = node.output[SUM_OUTPUT] or f"{node.output[0]}/sum"
        return model

    def activations(self, inputs: Iterable[str]) -> dict[str, None]:
        """In forward order, these inputs and the values that are computed from their contents."""
        found = dict.fromkeys(inputs)
        for node in self.nodes:
            sources = node.inputs[:1] if node.op == "CastLike" else node.inputs
            if node.op not in _NOT_ACTIVATIONS and any(each in found for each in sources):
                outputs = list(node.outputs)
                if node.op.endswith("EmbedLayerNormalization"):
                    del outputs[1:2]  # the mask
                found |= dict.fromkeys(filter(None, outputs))
        return found

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on an input in any way. The others are weights and constants."""
        found = set(self.inputs)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(filter(None, node.outputs))
        return found

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {value: [] for value in self.producers}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found

    def ancestors(self, values: Iterable[str], within: Collection[str]) -> set[str]:
        """These values and all that they are computed from, going only through those `within`."""
        found: set[str] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if value in within and value not in found:
                found.add(value)
                waiting.extend(self.producers[value].inputs if value in self.producers else ())
        return found

    def locate_weights(self, model: Any) -> Path:
        """Point a loaded model at its files of weights themselves, and give the folder that they
        are in. In the hub's cache, what lies beside the model is only links to them."""
        onnx = require("onnx", "onnx", self.path)
        entries = [
            entry
            for tensor in onnx.external_data_helper._get_all_tensors(model)
            for entry in tensor.external_data
            if entry.key == "location"
        ]
        files = {entry.value: (self.path.parent / entry.value).resolve() for entry in entries}
        folder = Path(commonpath([file.parent for file in files.values()] or [self.path.parent]))
        for entry in entries:
            entry.value = files[entry.value].relative_to(folder).as_posix()
        return folder

    def with_outputs(self, values: Iterable[str]) -> Any:
        """A copy of the model that gives these values as well."""
        model = self.load()
        given = {each.name for each in model.graph.output}
        for value in dict.fromkeys(values):
            if value not in given:
                model.graph.output.add(name=value)
        return model

    def part(self, model: Any, outputs: Sequence[str], given: Mapping[str, np.ndarray]) -> Any:
        """The part of a loaded model that makes `outputs` from its inputs and `given` values."""
        onnx, whole = require("onnx", "onnx", self.path), model.graph
        computed = self.ancestors(outputs, self.producers.keys() - given.keys())
        used = {name for value in computed for name in self.producers[value].inputs}
        part = onnx.helper.make_model(
            onnx.GraphProto(name=whole.name),
            ir_version=model.ir_version,
            opset_imports=model.opset_import,
            functions=model.functions,
        )
        graph = part.graph
        graph.node.extend(node for node in whole.node if not computed.isdisjoint(node.output))
        for node in graph.node:  # one may be needed for another of its outputs
            node.output[:] = [f"{name}/unused" if name in given else name for name in node.output]
        graph.initializer.extend(each for each in whole.initializer if each.name in used)
        graph.input.extend(each for each in whole.input if each.name in used)
        for name in sorted(used & given.keys()):
            kind = onnx.helper.np_dtype_to_tensor_dtype(given[name].dtype)
            shape = [None] * given[name].ndim
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
        for name in outputs:
            graph.output.add(name=name)
        return part


def _node(node: Any) -> Node:
    notes = {each.key: each.value for each in node.metadata_props}
    # A Python list: the root, which is empty, then each module, and last the node itself.
    noted = notes.get("pkg.torch.onnx.name_scopes")
    scopes = None if noted is None else re.findall(r"'([^']*)'", noted)[1:-1]
    return Node(node.name, node.op_type, list(_inputs(node)), list(node.output), scopes)


def _inputs(node: Any) -> Iterator[str]:
    yield from filter(None, node.input)
    for subgraph in (attribute.g for attribute in node.attribute):
        own = {value for inner in subgraph.node for value in inner.output}
        own.update(each.name for each in subgraph.input)
        yield from (x for inner in subgraph.node for x in _inputs(inner) if x not in own)


def _in_forward_order(nodes: Sequence[Node]) -> list[Node]:
    """The format asks for that order, but onnxruntime does not, so some tools do not keep it."""
    places = {value: place for place, node in enumerate(nodes) for value in node.outputs}
    earlier = {
        place: [places[value] for value in node.inputs if value in places]
        for place, node in enumerate(nodes)
    }
    if all(other < place for place, others in earlier.items() for other in others):
        return list(nodes)
    return [nodes[place] for place in TopologicalSorter(earlier).static_order()]


def _inline_branch_without_cache(graph: Any, onnx: Any) -> None:
    """A merged decoder is one `If` around two whole models, and no value can be read inside it."""
    switches = [x for x in graph.node if x.op_type == "If" and x.input[0] == CACHE_SWITCH]
    for switch in switches:
        branch = next(each.g for each in switch.attribute if each.name == "else_branch")
        graph.initializer.extend(branch.initializer)
        graph.node.extend(branch.node)
        for inner, outer in zip(branch.output, switch.output, strict=True):
            if inner.name != outer:
                graph.node.append(onnx.helper.make_node("Identity", [inner.name], [outer]))
        graph.node.remove(switch)
