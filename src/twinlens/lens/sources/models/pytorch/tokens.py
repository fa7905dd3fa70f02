"""The tokens that a Hugging Face model is given: of texts, for its decoder, and masked."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from twinlens.errors import InputError
from twinlens.lens.sources.models.batches import ASKED, TextPair
from twinlens.lens.sources.numbers import to_numpy
from twinlens.support.randomness import stream

IGNORED = -100
"""The label of a position that has no target."""
MASKED_SHARE = 0.15
_NO_LIMIT = 10**6  # a tokeniser without a limit gives a huge number for it


def most_tokens(model: Any, config: Any, tokenizer: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else _NO_LIMIT  # XLNet's is -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (reserved := getattr(table, "padding_idx", None)) is not None:
        positions -= reserved + 1  # RoBERTa counts positions from just after its padding
    return int(min(tokenizer.model_max_length, positions, _NO_LIMIT))


def names(tokenizer: Any, size: int) -> list[str]:
    known = {
        n: name.replace("Ġ", "␣").replace("▁", "␣") for name, n in tokenizer.get_vocab().items()
    }
    return [known.get(number) or f"token {number}" for number in range(size)]


def tokenised(tokenizer: Any, prefix: str, texts: Sequence[str], **options: Any) -> Any:
    """A start or end token that a text has already is not added again."""
    pairs = [text for text in texts if isinstance(text, TextPair)]
    firsts = [prefix + text for text in ([pair.first for pair in pairs] or texts)]
    seconds = [pair.second for pair in pairs] or None
    found = tokenizer(firsts, seconds, return_special_tokens_mask=True, verbose=False, **options)
    columns = list(found.values())
    for row, (ids, added) in enumerate(
        zip(found["input_ids"], found["special_tokens_mask"], strict=True)
    ):
        for edge, inner in ((0, 1), (-1, -2)):
            if len(ids) > 1 and ids[edge] == ids[inner] and added[edge] and not added[inner]:
                for column in columns:
                    del column[row][inner]
    return found


def spans(tokenizer: Any, prefix: str, text: str, limit: int, whose: str) -> list[tuple[int, int]]:
    if tokenizer.is_fast and not isinstance(text, TextPair):
        found = tokenised(tokenizer, prefix, [text], return_offsets_mapping=True)["offset_mapping"]
        if len(found[0]) <= limit or tokenizer.truncation_side == "right":
            return [(max(0, a - len(prefix)), max(0, b - len(prefix))) for a, b in found[0]]
    raise InputError(
        f"Cannot tell which words {whose} reads: that takes single texts, and a fast tokeniser "
        "whose truncation_side is 'right'. Use pool='mean', and shorten any text that is too long."
    )


def padded(found: Any, padding: int, length: int = 1) -> dict[str, Any]:
    """On the right, where it shifts no position; to at least this length."""
    lengths = np.array([len(each) for each in found["input_ids"]])
    real = np.arange(max(length, lengths.max())) < lengths[:, None]

    def filled(rows: Any, filler: int) -> torch.Tensor:
        values = np.full(real.shape, filler)
        values[real] = np.concatenate(rows)
        return torch.tensor(values)

    batch = {"input_ids": filled(found["input_ids"], padding)}
    if any(map(any, types := found.get("token_type_ids", ()))):
        batch["token_type_ids"] = filled(types, 0)
    return batch | {"attention_mask": torch.tensor(real).long()}


def with_padding_last(batch: dict[str, Any]) -> dict[str, Any]:
    padding = torch.as_tensor(batch["attention_mask"]) == 0
    order = padding.to(torch.uint8).argsort(dim=1, stable=True)
    return batch | {
        key: torch.as_tensor(value).gather(1, order)
        for key, value in batch.items()
        if getattr(value, "shape", None) == padding.shape and "decoder" not in key
    }


def one_step_behind(model: Any, targets: torch.Tensor) -> torch.Tensor:
    """What a decoder is given, to write these tokens."""
    config, generation = model.config, getattr(model, "generation_config", None)
    padding = getattr(config, "pad_token_id", None) or 0
    starts = [getattr(each, "decoder_start_token_id", None) for each in (config, generation)]
    shifted = targets.masked_fill(targets == IGNORED, padding)
    if config.model_type in ("mbart", "plbart"):  # these start from the last token, its language
        last = (shifted != padding).sum(dim=1, keepdim=True) - 1
        return torch.cat([shifted.gather(1, last.clamp(min=0)), shifted[:, :-1]], dim=1)
    shifted = shifted.roll(1, dims=1)
    shifted[:, 0] = next((each for each in starts if each is not None), padding)
    return shifted


def masked(
    input_ids: Any, real: np.ndarray | None, skipped: int, tokenizer: Any, seed: int
) -> dict[str, np.ndarray]:
    """A text that has masks keeps them. Any other gets some, by the seed and its own tokens."""
    ids = to_numpy(input_ids, "input_ids")
    real = np.ones(ids.shape, bool) if real is None else real
    real = real & (real.cumsum(axis=1) > skipped)
    asked = real & (ids == tokenizer.mask_token_id)
    free = real & ~np.isin(ids, tokenizer.all_special_ids)
    for row in np.flatnonzero(~asked.any(axis=1)):
        places = np.flatnonzero(free[row])
        rng = stream("masked tokens", seed, zlib.crc32(ids[row, places].astype(np.int64).tobytes()))
        asked[row, rng.permutation(places)[: max(1, round(MASKED_SHARE * len(places)))]] = True
    return {"input_ids": np.where(asked, tokenizer.mask_token_id, ids), ASKED: asked}
