"""Which of an export's values are its components, and what they are called."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

from twinlens.errors import InputError, counted, listing
from twinlens.lens.backends.base import ModelInfo
from twinlens.lens.backends.onnx.graph import Graph
from twinlens.lens.backends.onnx.modules import module_results, usual_modules, without_wrapper
from twinlens.lens.backends.onnx.structure import residual_stream, steps_of
from twinlens.lens.components import EMBEDDING, LAST_STATE, LOGITS
from twinlens.support.patterns import select

HIDDEN = "hidden."
_LAST_HIDDEN = ("hidden.-1", "hidden.*")
_RESULTS = (LAST_STATE, EMBEDDING, LOGITS)
_NOT_LAYERS = (
    *("Cast", "Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    *("QuantizeLinear", "DynamicQuantizeLinear"),
)

Named = dict[str, str]
"""From each component's name to its value in the graph, in forward order."""


class Layers:
    """`outputs` are the graph's own, by their names as components.

    `normalised_last` says whether its library gives the last hidden state after the final norm,
    unless the `original` shows it. With `only_paired`, it has no layer that is not the original's.
    """

    def __init__(
        self,
        graph: Graph,
        main_input: str,
        outputs: Named,
        original: ModelInfo | None,
        *,
        normalised_last: bool,
        only_paired: bool,
    ) -> None:
        self._graph, self._outputs, self._original = graph, outputs, original
        self._normalised_last, self._only_paired = normalised_last, only_paired
        self._steps = steps_of(graph, main_input, outputs.values())
        self._theirs = list(original.components) if original else []
        # A plain module may have a list of layers that is called `hidden`.
        states = original.bottleneck_layers if original and original.takes == "keywords" else ()
        self._their_states = [name for name in states if name.startswith(HIDDEN)]
        self.left_out: dict[str, str] = {}
        self.hidden = self._hidden()

    # What it has

    def _hidden(self) -> Named:
        """Numbered as in transformers: each block's input, and then the last block's result."""
        stream = residual_stream(self._graph, self._steps)
        blocks, due = len(stream.block_inputs) if stream else 0, len(self._their_states) - 1
        if self._only_paired and self._their_states and blocks != due:
            found_blocks = counted(blocks, "Transformer block")
            return self._none(f"its graph shows {found_blocks}, and the other has {due}")
        if stream is None:
            return {}
        found = {f"{HIDDEN}{number}": value for number, value in enumerate(stream.block_inputs)}
        last, normalised = f"{HIDDEN}{blocks}", self._last_is_normalised()
        if normalised:
            found[last] = self._outputs.get(LAST_STATE, stream.normalised)
        elif normalised is None and stream.last != stream.normalised:
            self.left_out[last] = f"{last} (it may be before or after the final norm)"
        else:
            found[last] = stream.last
        return found

    def _last_is_normalised(self) -> bool | None:
        """A model without a head has a `last_hidden_state` besides, just if that is another value.
        With a head, language models give the normalised state, and vision models do not."""
        original = self._original
        if original is None or original.exported or not self._their_states:
            return self._normalised_last
        if LOGITS not in original.components:
            return LAST_STATE not in original.components
        return True if original.text else False if original.reads_images else None

    @cached_property
    def _modules(self) -> Named:
        results = without_wrapper(module_results(self._graph, self._outputs.values()), self._theirs)
        layers = [name for name in self._theirs if name not in _RESULTS]
        for name, following in pairwise([*layers, None]):
            # A layer that has no node may have been folded into the one before it.
            folded_in = following and following.partition("#")[0] not in results
            called_twice = f"{name}#2" in layers
            if name in results and (folded_in or called_twice):
                results[name] = None
        return {name: value for name, value in results.items() if value}

    @cached_property
    def _values(self) -> Named:
        return {value: value for value in self._graph.producers if value in self._graph.varying}

    def _bottlenecks(self) -> Named:
        ends = (step.result for step in self._steps if step.nodes[-1].op not in _NOT_LAYERS)
        return {value: value for value in ends if value not in self._outputs.values()}

    def bottlenecks_among(self, layers: Named) -> list[str]:
        """All the hidden states, if any is among them, since their number is its depth."""
        if any(self.hidden.get(name) == value for name, value in layers.items()):
            return list(self.hidden)
        ends = {step.result for step in self._steps}
        return [name for name, value in layers.items() if value in ends]

    # What is wanted of it

    def usual(self) -> Named:
        """Those that the original has too; or else the best that the graph offers."""
        if self._only_paired:
            return self._paired()
        if found := (not self._their_states and self._namesakes()) or self.hidden:
            return found
        modules = {name: self._modules[name] for name in usual_modules(list(self._modules))}
        return modules or self._bottlenecks()

    def _paired(self) -> Named:
        theirs = [x for x in self._theirs if x not in _RESULTS and x not in self._outputs]
        if not theirs:
            return {}
        an_output_pairs = not self._outputs.keys().isdisjoint(self._theirs)
        if not (an_output_pairs or (LAST_STATE in self._outputs and self._their_states)):
            # A check would judge an inner value in place of what the file gives.
            return self._none("none of its outputs is one of the other's")
        if self._their_states:
            return {name: value for name, value in self.hidden.items() if name in theirs}
        found = self._namesakes()
        if absent := [name for name in theirs if name not in found]:
            self.left_out["layers"] = f"{listing(absent, 4)} (not found in its graph)"
        return found

    def _none(self, reason: str) -> Named:
        self.left_out = {"layers": f"its inner layers ({reason})"}
        return {}

    def _namesakes(self) -> Named:
        theirs = [name for name in self._theirs if name not in self._outputs]
        known = self._values | self._modules if theirs else {}
        return {name: known[name] for name in theirs if name in known}

    def chosen(self, patterns: Sequence[str], subject: str) -> Named:
        """A pattern means values only if it fits no hidden state, output or module."""
        named = self._modules | self.hidden | self._outputs
        if not any(pattern.startswith(HIDDEN) for pattern in patterns):
            self.left_out = {}
        elif "layers" in self.left_out and LAST_STATE not in named:
            raise InputError(
                f"{subject} cannot give {self.left_out['layers']}. Choose modules in place of "
                "hidden states, or leave out layers."
            )
        found: Named = {}
        for pattern in patterns:
            if pattern in _LAST_HIDDEN and not self.hidden and LAST_STATE in named:
                found[LAST_STATE] = named[LAST_STATE]
            else:
                found |= _fitting(pattern, named, self._values, subject)
        with_last = self.hidden and list(self.hidden)[-1] in found
        if with_last and LAST_STATE in named and named[LAST_STATE] not in found.values():
            found[LAST_STATE] = named[LAST_STATE]  # as the original gives it, after a further norm
        order = {value: place for place, value in enumerate(self._graph.producers)}
        return dict(sorted(found.items(), key=lambda item: order.get(item[1], len(order))))


def _fitting(pattern: str, named: Mapping[str, str], values: Named, subject: str) -> Named:
    with suppress(InputError):
        return {name: named[name] for name in select(named, [pattern], subject)}
    return {name: values[name] for name in select([*named, *values], [pattern], subject)}
