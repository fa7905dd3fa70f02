"""Small real models, and faults to plant in them."""

import copy

import torch
import transformers as hf

from tests.lens.sources.samples import TOKENIZER, VOCABULARY, sentences

TEXTS = list(dict.fromkeys(sentences(60)))
BLOCKS = 4
_SIZES = {"hidden_size": 32, "num_hidden_layers": BLOCKS, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 32, "vocab_size": len(VOCABULARY), "initializer_range": 0.2}
FAMILIES = {
    "LlamaForCausalLM": {},
    "GPT2LMHeadModel": {"bos_token_id": 2, "eos_token_id": 3},
    "BertForMaskedLM": {},
    "ViTForImageClassification": {"image_size": 8, "patch_size": 4, "num_labels": 5},
}


def tiny(family, seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(hf, family)
    config = kind.config_class(**_SIZES | FAMILIES.get(family, {}) | settings)
    return kind(config).eval().requires_grad_(False)


def saved(model, folder, tokenizer=TOKENIZER):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


def blocks_of(model):
    return next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))


@torch.no_grad()
def round_weights(module, bits):
    for weights in module.parameters():
        if weights.ndim == 2:
            step = weights.abs().amax(dim=1, keepdim=True).clamp(1e-9) / (2 ** (bits - 1) - 1)
            weights.copy_((weights / step).round() * step)


@torch.no_grad()
def _transpose(block):
    square = next(w for w in block.parameters() if w.ndim == 2 and w.shape[0] == w.shape[1])
    square.copy_(square.T.clone())


def _wrong_epsilon(block):
    for layer in block.modules():
        for name in {"eps", "variance_epsilon"} & vars(layer).keys():
            setattr(layer, name, 1e-2)


def _swap_activation(block):
    for layer in list(block.modules()):
        for name, child in list(layer.named_children()):
            if "act" in name and not list(child.parameters()):
                setattr(layer, name, torch.nn.ReLU())


FAULTS = {
    "few bits": lambda block: round_weights(block, 3),
    "transposed": _transpose,
    "epsilon": _wrong_epsilon,
    "activation": _swap_activation,
}


def damaged(model, fault, block):
    other = copy.deepcopy(model)
    FAULTS[fault](blocks_of(other)[block])
    return other


def rounded(model, bits):
    other = copy.deepcopy(model)
    round_weights(blocks_of(other), bits)
    return other
