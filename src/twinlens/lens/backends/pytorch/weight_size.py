"""The room that a module's weights would take in a file."""

from collections.abc import Iterator
from typing import Any


def bytes_of_weights(module: Any) -> int:
    """What its `state_dict` holds, with tied weights counted once."""
    tensors = list(_tensors(list(module.state_dict(keep_vars=True).values())))
    return sum({id(x): x.numel() * x.element_size() for x in tensors}.values())


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):  # as a dynamically quantised layer packs its own
        for inner in value:
            yield from _tensors(inner)
    elif hasattr(value, "__tensor_flatten__"):  # as torchao's, which only pass for floats
        yield from _tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif hasattr(value, "element_size"):
        yield value
