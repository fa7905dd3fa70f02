"""A language model run as it is when it writes: a token at a time, through its own cache."""

import inspect
from typing import Any

import numpy as np
import torch

from twinlens.lens.backends.pytorch import hooks

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What transformers calls a cache, in its several versions and architectures."""


def through_cache(module: Any, core: Any, ids: np.ndarray, prompt_tokens: int) -> np.ndarray | None:
    """As `Decoding.decode`. The `core` is the model inside any adapter, and its `forward` says
    which arguments there are."""
    parameters = inspect.signature(core.forward).parameters
    keyword = _cache_keyword(type(core))
    tokens = torch.tensor(ids, dtype=torch.int64, device=core.device)[None]
    positions = torch.arange(len(ids), device=core.device)[None]
    stops = range(max(1, prompt_tokens), len(ids) + 1)
    cache, rows = None, []
    with hooks.evaluating(module, seed=0, may_write=False):
        for start, stop in zip([0, *stops], stops, strict=False):
            given = {"input_ids": tokens[:, start:stop], "use_cache": True, "return_dict": True}
            if "position_ids" in parameters:  # a recurrent model has none, and nothing to mask
                given["attention_mask"] = torch.ones_like(tokens[:, :stop])
                given["position_ids"] = positions[:, start:stop]
            outputs = module(**given | ({} if cache is None else {keyword: cache}))
            cache = next((outputs[name] for name in _CACHE_NAMES if name in outputs), None)
            if cache is None:
                return None
            rows.append(hooks.to_array(outputs["logits"][0, -1], copy=True))
    return np.array(rows)[min(1, prompt_tokens) :]


def _cache_keyword(kind: type) -> str:
    """A subclass may leave the argument to its parent."""
    for ancestor in kind.__mro__:
        if "forward" in vars(ancestor):
            parameters = inspect.signature(vars(ancestor)["forward"]).parameters
            if found := [name for name in _CACHE_NAMES if name in parameters]:
                return found[0]
    return "past_key_values"
