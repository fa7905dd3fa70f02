"""A language model's own continuations of prompts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from twinlens.lens.backends.pytorch import hooks


def greedy(
    module: Any, prompts: Sequence[np.ndarray], most_tokens: int, stop_token: int | None
) -> list[tuple[list[int], bool]]:
    """As `Generating.generate`. An answer that came to a stop ends with the token that stopped it.

    The prompts are padded on the left.
    """
    from transformers import GenerationConfig

    length = max(map(len, prompts))
    ids, mask = torch.zeros(2, len(prompts), length, dtype=torch.int64)
    for row, prompt in enumerate(prompts):
        ids[row, length - len(prompt) :] = torch.as_tensor(prompt)
        mask[row, length - len(prompt) :] = 1
    own = np.ravel([module.generation_config.eos_token_id]).tolist()
    stops = list({*own, stop_token} - {None})
    plain = GenerationConfig(
        do_sample=False,
        max_new_tokens=most_tokens,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
    )
    with hooks.evaluating(module, seed=0), ExitStack() as undo:
        # Whatever a config leaves unset, such as a penalty, transformers takes from the model's.
        for inner in module.modules():
            if "generation_config" in vars(inner):
                undo.enter_context(hooks.configured(inner, generation_config=plain))
        written = module.generate(
            input_ids=ids.to(module.device),
            attention_mask=mask.to(module.device),
            generation_config=plain,
        )
    found = []
    for tokens in written[:, length:].tolist():
        end = next((place + 1 for place, token in enumerate(tokens) if token in stops), None)
        found.append((tokens[:end], end is not None))
    return found
