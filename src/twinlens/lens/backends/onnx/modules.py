"""Which of a graph's values each PyTorch module returned, by the names that its exporter left."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from twinlens.lens.backends.onnx.graph import Graph, Node

_TRACED_VALUE = re.compile(r"/(.+)/[^/]+_output_\d+")
_TRACED_NODE = re.compile(r"/(.+)/[^/]+")


def module_results(graph: Graph, outputs: Collection[str]) -> dict[str, str | None]:
    """By each module's path, in forward order. None, if no one value is known to be its result."""
    activations = graph.activations(graph.inputs)
    live = graph.ancestors(outputs, activations)
    values = [value for value in activations if value in live and value in graph.producers]
    inside: dict[str, list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        for path in _paths(graph.producers[value], value):
            inside[path].append(place)

    results: dict[str, str | None] = {}
    for path, places in sorted(inside.items(), key=lambda item: item[1][-1]):
        last, span = values[places[-1]], set(values[places[0] : places[-1] + 1])
        sole_result = graph.ancestors([last], span).issuperset(values[place] for place in places)
        result = _after_rounding(graph, last)
        known = sole_result and not (_may_go_on(graph, result) or _has_folded_norm(graph, last))
        results[path] = result if known else None
    return results


def module_paths(node: Node, value: str) -> list[str]:
    """The modules that a node was in, from the outermost."""
    return list(_paths(node, value))


def _paths(node: Node, value: str) -> Iterator[str]:
    """A quantiser replaces nodes and keeps their values' names, so those are preferred."""
    yield from node.scopes or ()
    renamed = not value.startswith("/")  # as an output is
    traced = _TRACED_NODE.fullmatch(node.name) if renamed else _TRACED_VALUE.fullmatch(value)
    path: list[str] = []
    for name in traced[1].split("/") if traced else ():
        if path and name.startswith(f"{path[-1]}."):  # `/features/features.0` is `features.0`
            path.pop()
        path.append(name)
        yield ".".join(path)


def _after_rounding(graph: Graph, value: str) -> str:
    """Static quantisation rounds a value and restores it, and may leave a ReLU to the rounding."""
    rounding = graph.consumers[value]
    if [node.op for node in rounding] != ["QuantizeLinear"]:
        return value
    restoring = (x for x in graph.consumers[rounding[0].outputs[0]] if x.op == "DequantizeLinear")
    return next((node.outputs[0] for node in restoring), value)


def _may_go_on(graph: Graph, value: str) -> bool:
    """Whether the next node was made by a later tool, and so may be the module's own. Of the names
    that the TorchScript exporter gives, only those of the graph's outputs can be lost that way."""
    following = graph.consumers[value]
    if graph.has_scopes:
        return any(node.scopes is None for node in following)
    return not all(any(x.startswith("/") for x in (node.name, *node.outputs)) for node in following)


def _has_folded_norm(graph: Graph, value: str) -> bool:
    """The TorchScript exporter folds BatchNorm into the convolution before it. The node keeps the
    convolution's name, and its weights get a new one. Quantising leaves a few nodes after it."""
    if "/Conv_" not in value:
        return False
    own = [node for name, node in graph.producers.items() if name.startswith(value)]
    return any(name.startswith("onnx::Conv_") for node in own for name in node.inputs)


def without_wrapper(
    results: dict[str, str | None], names: Collection[str]
) -> dict[str, str | None]:
    """A model is often exported inside a wrapper, whose attribute then begins every path. This
    takes off whichever beginning leaves the most of these names."""
    shared = [""]
    for path in sorted(results, key=len):
        inner = (other for other in results if len(other) > len(path))
        if all(other.startswith(f"{path}.") for other in inner):
            shared.append(f"{path}.")
    prefix = max(shared, key=lambda prefix: sum(prefix + name in results for name in names))
    return {x.removeprefix(prefix): value for x, value in results.items() if x.startswith(prefix)}


def usual_modules(paths: Sequence[str]) -> list[str]:
    """The items of any list of blocks, and the innermost modules outside such lists."""
    parents = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.", path)}
    chosen = []
    for path in paths:
        numbered = [part.isdecimal() for part in path.split(".")]
        if not any(numbered[:-1]) and (numbered[-1] or path not in parents):
            chosen.append(path)
    return chosen
