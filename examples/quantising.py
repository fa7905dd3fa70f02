"""Which layers does rounding DistilGPT-2's weights to four bits hurt?

    python examples/quantising.py [TEXTS.txt]

Without a file, it takes sentences from Python's own help.
"""

import copy
import sys

import torch
from fine_tuning import default_texts
from transformers import AutoModelForCausalLM

import twinlens as tl


@torch.no_grad()
def quantised(model, bits=4):
    """Each output's weights in the blocks are rounded to evenly spaced levels."""
    rounded = copy.deepcopy(model)
    for weights in rounded.transformer.h.parameters():
        if weights.ndim == 2:
            step = weights.abs().amax(dim=0) / (2 ** (bits - 1) - 1)
            weights.copy_((weights / step).round() * step)
    return rounded


def main(texts):
    full = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return tl.compare(
        {"full": full, "rounded": quantised(full)},
        ["cka_debiased", "same_prediction", "patching"],
        inputs=texts,
        components="matching",
    )


if __name__ == "__main__":
    result = main(sys.argv[1] if sys.argv[1:] else default_texts(100)[1])
    print(result.summary, *result.warnings, sep="\n\n")
    # The share of wrong answers that is put right by running the full model up to each layer.
    print(result.parting.query("model_a == 'full'")[["component_a", "share"]])
