"""The Hugging Face models whose components follow from their config, so that they need no trial.

Each gives a hidden state of one width before its first block and after every block, and gives an
example the same values in any padded batch. A test holds every family here to what the trial finds.
"""

from collections.abc import Collection
from itertools import chain
from typing import Any

from torch import nn

from twinlens.lens.backends.base import Component
from twinlens.lens.backends.pytorch.mapped import Mapped
from twinlens.lens.components import LOGITS

DECODERS = (
    *("bloom", "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gptj"),
    *("granite", "llama", "mistral", "mixtral", "olmo", "olmo2", "phi", "phi3", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm", "starcoder2"),
)
ENCODERS = ("bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
_STOCK = (
    "torch.nn.modules.",
    "transformers.models.",
    "transformers.activations",
    "transformers.pytorch_utils",
)


def declared_components(model: Any, states: Collection[str]) -> dict[str, Component]:
    """These hidden states, and its logits. None at all, if its head is of another kind."""
    config, kind = model.config, type(model).__name__
    components = dict.fromkeys(states, Component(config.hidden_size, (1,), per_token=True))
    encoder = config.model_type in ENCODERS
    if model.base_model is model:
        return components
    if kind.endswith("ForMaskedLM" if encoder else ("ForCausalLM", "LMHeadModel")):
        classes = len(model.get_output_embeddings().weight)
        return components | {LOGITS: Component(classes, (1,), per_token=True)}
    if encoder and kind.endswith("ForTokenClassification"):
        return components | {LOGITS: Component(config.num_labels, (1,), per_token=True)}
    if encoder and kind.endswith("ForSequenceClassification"):
        return components | {LOGITS: Component(config.num_labels)}
    return {}


def hidden_states(model: Any) -> list[str]:
    """Their names, if it is of one of these families and is as it came. A pruned one is not."""
    if model.config.model_type not in (*DECODERS, *ENCODERS) or not _is_stock(model):
        return []
    blocks = next(each for each in model.base_model.modules() if isinstance(each, nn.ModuleList))
    count = model.config.num_hidden_layers
    return [f"hidden.{number}" for number in range(count + 1)] if len(blocks) == count else []


def _is_stock(model: nn.Module) -> bool:
    """Whether every part is the library's own: not quantised, wrapped, replaced or hooked."""
    for layer in model.modules():
        if not type(layer).__module__.startswith(_STOCK) or "forward" in vars(layer):
            return False
        added = chain(layer._forward_hooks.values(), layer._forward_pre_hooks.values())
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in added):
            return False
    return all(type(weight) in (nn.Parameter, Mapped) for weight in model.parameters())
