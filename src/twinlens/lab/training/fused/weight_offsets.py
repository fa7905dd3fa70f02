"""Where each of a model's arrays lies in the one vector that the kernels read."""

from collections.abc import Mapping
from math import prod

import numpy as np
from jaxtyping import Float

SLOT_MULTIPLE = 128
"""A batch is padded to a multiple of this many slots, so that no block of slots needs a mask."""

TOKEN_TABLE, PLACE_TABLE = "embedding.tokens", "embedding.places"
FINAL_NORM = "stack.final_norm"


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def padded_slots(rows: int) -> int:
    return -(-rows // SLOT_MULTIPLE) * SLOT_MULTIPLE


def padded_vocabulary(vocabulary: int) -> int:
    """A side of one of Triton's products is a power of two, and at least 16."""
    return max(16, power_of_two_from(vocabulary))


class Layout:
    """Queries, keys and values lie side by side, as do each norm's scale and shift.

    Both tables are padded with rows of zeros, which stay zero. The table of places needs them
    because a batch's padding counts its places as one more example, which may be the longest.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        layers = sum(name.endswith(".attention.query.weight") for name in shapes)
        self.blocks = [f"stack.blocks.{number}" for number in range(layers)]
        names = _names(self.blocks)
        if odd := set(names) ^ set(shapes):
            raise ValueError(f"This is not the paper's kind of decoder: see {min(odd)}.")
        self.shapes = dict(shapes)
        self.vocabulary, self.width = shapes[TOKEN_TABLE]
        self.padded_vocabulary = padded_vocabulary(self.vocabulary)
        self.max_length = shapes[PLACE_TABLE][0]
        self.padded_length = max(self.max_length, SLOT_MULTIPLE)
        self.hidden_width = shapes[f"{self.blocks[0]}.mlp.up.bias"][0]

        sizes = {name: prod(shape) for name, shape in shapes.items()}
        sizes[TOKEN_TABLE] = self.padded_vocabulary * self.width
        sizes[PLACE_TABLE] = self.padded_length * self.width
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name in names:
            self.offsets[name] = self.size
            self.size += sizes[name]

    def split(self, vector: Float[np.ndarray, " weight"]) -> dict[str, np.ndarray]:
        """Each array by its name, as a view of the vector."""
        return {
            name: vector[offset : offset + prod(self.shapes[name])].reshape(self.shapes[name])
            for name, offset in self.offsets.items()
        }

    def join(self, arrays: Mapping[str, np.ndarray]) -> Float[np.ndarray, " weight"]:
        if {name: array.shape for name, array in arrays.items()} != self.shapes:
            raise ValueError("The checkpoint belongs to another model.")
        vector = np.zeros(self.size, np.float32)
        for name, view in self.split(vector).items():
            view[...] = arrays[name]
        return vector


def _names(blocks: list[str]) -> list[str]:
    names = [TOKEN_TABLE, PLACE_TABLE, f"{FINAL_NORM}.scale", f"{FINAL_NORM}.shift"]
    for block in blocks:
        attention = [f"{block}.attention.{layer}" for layer in ("query", "key", "value", "out")]
        mlp = [f"{block}.mlp.up", f"{block}.mlp.down"]
        for layers in (attention, mlp):
            names += [f"{layer}.weight" for layer in layers]
            names += [f"{layer}.bias" for layer in layers]
        for norm in (f"{block}.attention_norm", f"{block}.mlp_norm"):
            names += [f"{norm}.scale", f"{norm}.shift"]
    return names
