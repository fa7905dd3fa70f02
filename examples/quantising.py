"""Is DistilGPT-2 the same model with its weights rounded, and if not, which block broke it?

    python examples/quantising.py [TEXTS.txt]

Without a file, it takes sentences from Python's own help.
"""

import copy
import sys

import torch
from fine_tuning import default_texts
from transformers import AutoModelForCausalLM

import twinlens as tl

RECIPES = {"Eight bits": [8, 8, 8, 8, 8, 8], "Three bits in block 2": [8, 8, 3, 8, 8, 8]}


@torch.no_grad()
def quantised(model, bits_by_block):
    """Each output's weights are rounded to evenly spaced levels."""
    rounded = copy.deepcopy(model)
    for block, bits in zip(rounded.transformer.h, bits_by_block, strict=True):
        for weights in block.parameters():
            if weights.ndim == 2:
                step = weights.abs().amax(dim=0) / (2 ** (bits - 1) - 1)
                weights.copy_((weights / step).round() * step)
    return rounded


def main(texts):
    full = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return {
        name: tl.check(full, quantised(full, bits), texts, require="kl_divergence<=0.05")
        for name, bits in RECIPES.items()
    }


if __name__ == "__main__":
    for name, result in main(sys.argv[1] if sys.argv[1:] else default_texts(100)[1]).items():
        print(f"{name}\n{result.summary}\n")
