"""A language model's own answers to chats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.models import tokenising
from twinlens.lens.sources.models.pytorch import hooks


def answered(model: Any, chats: Sequence[Chat], most_tokens: int) -> list[Chat]:
    """Each with one more turn, in which a `HubModel` takes its likeliest token at every step."""
    tokenizer, module = model.tokenizer, model.module
    texts = [
        tokenising.rendered(tokenizer, model.chat_template, chat.messages, prompt=True)
        for chat in chats
    ]
    prompts = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    reversed_batch = tokenising.padded({"input_ids": [ids[::-1] for ids in prompts]}, 0)
    batch = {key: torch.tensor(x).flip(1).to(module.device) for key, x in reversed_batch.items()}
    length = batch["input_ids"].shape[1]
    own = np.ravel([module.generation_config.eos_token_id]).tolist()
    ends = list({*own, tokenizer.eos_token_id} - {None})
    with hooks.evaluating(module, model.draw):
        written = module.generate(
            **batch,
            do_sample=False,
            num_beams=1,
            max_new_tokens=max(1, min(most_tokens, model.max_tokens - length)),
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
        )
    found = []
    for chat, ids in zip(chats, written[:, length:].tolist(), strict=True):
        end = next((place for place, token in enumerate(ids) if token in ends), None)
        text = tokenizer.decode(ids[:end], skip_special_tokens=True)
        turn = {"role": "assistant", "content": text}
        found.append(Chat.of([*chat.messages, turn], unfinished=end is None))
    return found
