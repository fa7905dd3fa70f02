"""Finding a Transformer's residual stream from the shape of its graph, without the nodes' names.

Some nodes lie on every path from the input to the result. They cut the graph into steps. A step
that adds something to its own input is residual, and a block begins at each one that has attention.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from twinlens.lens.backends.onnx.graph import SKIP_NORMS, SUM_OUTPUT, Graph, Node

_SUMS = ("Add", "Sum", *SKIP_NORMS)
_COPIES = ("Cast", "Identity", "Dropout", "Reshape", "QuantizeLinear", "DequantizeLinear")
_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
_PARTS_OF_A_NORM = ("ReduceMean", "Sub", "Pow", "Add", "Sqrt", "Div", "Reciprocal", "Mul")
_WITH_WEIGHTS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "MoE")
"""Parts of operators' names, which have many quantised and fused forms."""


class Step(NamedTuple):
    nodes: Sequence[Node]
    """All of the computation passes through the last of them."""
    skip: str | None
    """If it is residual, the value that it adds to."""

    @property
    def ops(self) -> set[str]:
        return {node.op for node in self.nodes}

    @property
    def result(self) -> str:
        return self.nodes[-1].outputs[0]

    @property
    def begins_a_block(self) -> bool:
        """The router of a mixture of experts has a softmax too."""
        spelled_out = "Softmax" in self.ops and "TopK" not in self.ops
        return bool(self.skip) and (spelled_out or any("Attention" in op for op in self.ops))


class Stream(NamedTuple):
    block_inputs: Sequence[str]
    last: str
    """What the last block gives."""
    normalised: str
    """The same after the model's final normalisation, if it has one."""


def steps_of(graph: Graph, main_input: str, outputs: Collection[str]) -> list[Step]:
    """On the way to the deepest output. The others may branch off earlier."""
    activations = graph.activations([main_input])
    live = max((graph.ancestors([each], activations) for each in outputs), key=len)
    nodes = [node for node in graph.nodes if not live.isdisjoint(node.outputs)]
    last_use = {value: place for place, node in enumerate(nodes) for value in node.inputs}

    steps: list[Step] = []
    start, needed_until = 0, last_use.get(main_input, 0)
    for place, node in enumerate(nodes):
        if needed_until <= place:
            own = nodes[start : place + 1]
            entry = nodes[start - 1].outputs if start else [main_input]
            steps.append(Step(own, _skip(graph, own, entry, live)))
            start = place + 1
        needed_until = max(needed_until, *(last_use.get(x, 0) for x in node.outputs if x in live))
    return steps


def _skip(
    graph: Graph, nodes: Sequence[Node], entry: Collection[str], live: set[str]
) -> str | None:
    """Attention and an MLP that run side by side are added one after the other."""
    weighted = any(part in node.op for node in nodes for part in _WITH_WEIGHTS)
    if nodes[-1].op not in _SUMS or not weighted:
        return None
    passing = [node for node in nodes if node.op in (*_SUMS, *_COPIES)]
    within = live & {value for node in passing for value in node.outputs}
    reached = graph.ancestors(nodes[-1].inputs, within | set(entry))
    return next((value for value in entry if value in reached), None)


def residual_stream(graph: Graph, steps: Sequence[Step]) -> Stream | None:
    starts = [place for place, step in enumerate(steps) if step.begins_a_block]
    if not starts:
        return None
    # The last block is as long as the one before it. A head may have residual steps of its own.
    residual = [place for place, step in enumerate(steps) if step.skip]
    last_block = [place for place in residual if place >= starts[-1]]
    length = residual.index(starts[-1]) - residual.index(starts[-2]) if starts[1:] else 2
    end = last_block[:length][-1]

    block_inputs = [skip for place in starts if (skip := steps[place].skip)]
    summed = steps[end].nodes[-1]
    if summed.op in SKIP_NORMS:
        last, normalised = summed.outputs[SUM_OUTPUT], summed.outputs[0]
    else:
        last = steps[end].result
        normalised = _after_norm(graph, steps[end + 1 :]) or last
    if _normalises_its_sums(graph, steps, starts[-1], end):
        last = normalised
    return Stream(block_inputs, last, normalised)


def _normalises_its_sums(graph: Graph, steps: Sequence[Step], attention: int, end: int) -> bool:
    """Whether the blocks are post-norm, as BERT's are, so that the last norm is the block's own."""
    summed = steps[attention].nodes[-1]
    if attention == end:
        return False
    if summed.op in SKIP_NORMS:
        return steps[end].skip != summed.outputs[SUM_OUTPUT]
    return _after_norm(graph, steps[attention + 1 : end]) is not None


def _after_norm(graph: Graph, steps: Sequence[Step]) -> str | None:
    """If the steps begin with a normalisation, its result. Older opsets spell one out."""
    for place, step in enumerate(steps):
        if step.ops <= set(_NORMS):
            return step.result
        if not step.ops <= {*_PARTS_OF_A_NORM, *_COPIES}:
            return None
        if "Sqrt" in step.ops:
            return _after_gain_and_bias(graph, step.result, steps[place + 1 :])
        if len(step.nodes) == 1 and not step.ops <= set(_COPIES):
            return None
    return None


def _after_gain_and_bias(graph: Graph, value: str, steps: Sequence[Step]) -> str:
    due = ["Mul", "Add"]
    for step in steps:
        node = step.nodes[-1]
        if len(step.nodes) > 1 or len(graph.varying.intersection(node.inputs)) > 1:
            break
        if node.op in due[:1]:
            value, due = step.result, due[1:]
        elif node.op not in _COPIES:
            break
    return value


def why_not_a_cut(graph: Graph, layers: Mapping[str, str]) -> str | None:
    """`layers` are the names of some values. A change to a fused sum would not reach its norm."""
    for value, name in layers.items():
        node = graph.producers[value]
        if node.op.endswith("Normalization") and value != node.outputs[0]:
            return f"{name} is inside a fused {node.op}"
        if node.op == "DequantizeLinear" and len(graph.consumers[node.inputs[0]]) > 1:
            return f"{name} is dequantised anew for each use"
    return None


def is_channels_first(graph: Graph, value: str, axes: int) -> bool:
    """By the nearest node before it that has a habit. ONNX convolves with the channels first."""
    node = graph.producers.get(value)
    while node is not None:
        if any(part in node.op for part in ("Conv", "Pool", "BatchNorm", "InstanceNorm")):
            return True
        if node.op in (*_NORMS, *SKIP_NORMS) or any(part in node.op for part in _WITH_WEIGHTS):
            return False
        if node.op == "Transpose":
            return axes > 3 and not is_channels_first(graph, node.inputs[0], axes)
        source = next((name for name in node.inputs if name in graph.varying), "")
        node = graph.producers.get(source)
    return axes > 3
