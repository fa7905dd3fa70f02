"""What an export is given. Inputs that a tokeniser does not make are made as transformers does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.batches import size_of
from twinlens.lens.backends.onnx.graph import CACHE_SWITCH
from twinlens.lens.io.numbers import to_numpy

PAST, PRESENT = "past_key_values", "present"
"""How Optimum begins the names of a cache's inputs and of its outputs."""
_TYPES = {"float": "float32", "double": "float64"}


def feed_of(
    inputs: Mapping[str, Any], batch: Mapping[str, Any], subject: str
) -> dict[str, np.ndarray]:
    """`inputs` are those that the graph declares."""
    if len(batch) == len(inputs) == 1:
        batch = dict(zip(inputs, batch.values(), strict=True))
    feed = {}
    for name, declared in inputs.items():
        x = to_numpy(batch[name], name) if name in batch else _made_up(declared, batch, subject)
        kind = declared.type.removeprefix("tensor(").removesuffix(")")
        feed[name] = x.astype(_TYPES.get(kind, kind), copy=False)
    return feed


def mask_of_tokens(batch: Mapping[str, Any]) -> np.ndarray:
    if "attention_mask" in batch:
        return to_numpy(batch["attention_mask"], "The mask")
    return np.ones(batch["input_ids"].shape, int)


def _made_up(declared: Any, batch: Mapping[str, Any], subject: str) -> np.ndarray:
    name = declared.name
    if name.startswith(PAST):
        sizes = [size if isinstance(size, int) else 0 for size in declared.shape[1:]]
        return np.zeros([size_of(batch), *sizes])
    if name == CACHE_SWITCH:
        return np.zeros([1] * len(declared.shape))
    if "input_ids" in batch:
        if name == "attention_mask":
            return mask_of_tokens(batch)
        if name == "token_type_ids":
            return np.zeros(batch["input_ids"].shape)
        if name == "position_ids":  # as `generate` counts them, from each text's first token
            counts = (mask_of_tokens(batch) != 0).cumsum(axis=1)
            return np.asarray(np.maximum(counts - 1, 0)[:, -batch["input_ids"].shape[1] :])
    raise InputError(f"{subject} needs {name!r}. Give batches that are dictionaries.")
