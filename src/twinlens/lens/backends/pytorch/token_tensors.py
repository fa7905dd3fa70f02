"""The tokens that a Hugging Face model is given: how many, and for its decoder."""

from typing import Any

import torch

from twinlens.lens.backends.base import NO_LIMIT
from twinlens.lens.components import NO_LABEL


def most_tokens(model: Any, config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else NO_LIMIT  # XLNet's is -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (reserved := getattr(table, "padding_idx", None)) is not None:
        positions -= reserved + 1  # RoBERTa counts positions from just after its padding
    return int(min(positions, NO_LIMIT))


def one_step_behind(model: Any, targets: torch.Tensor) -> torch.Tensor:
    """What a decoder is given, to write these tokens."""
    config, generation = model.config, getattr(model, "generation_config", None)
    padding = getattr(config, "pad_token_id", None) or 0
    starts = [getattr(each, "decoder_start_token_id", None) for each in (config, generation)]
    shifted = targets.masked_fill(targets == NO_LABEL, padding)
    if config.model_type in ("mbart", "plbart"):  # these start from the last token, its language
        last = (shifted != padding).sum(dim=1, keepdim=True) - 1
        return torch.cat([shifted.gather(1, last.clamp(min=0)), shifted[:, :-1]], dim=1)
    shifted = shifted.roll(1, dims=1)
    shifted[:, 0] = next((each for each in starts if each is not None), padding)
    return shifted
