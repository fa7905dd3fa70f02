"""Telling what kind of module a source is, through whatever wraps it. Imports no PyTorch."""

from collections.abc import Mapping
from typing import Any

from twinlens.errors import InputError
from twinlens.lens.components import EMBEDDING
from twinlens.lens.source import Source
from twinlens.support.extras import is_a, require


def unwrapped(module: Any) -> Any:
    if is_a(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        return unwrapped(module._orig_mod)
    if any(
        is_a(module, "torch.nn.parallel", n) for n in ("DataParallel", "DistributedDataParallel")
    ):
        return unwrapped(module.module)
    return module


def is_module(source: Source) -> bool:
    return is_a(source.value, "torch.nn", "Module")


def _is_named(source: Source) -> bool:
    return isinstance(source.value, str) and source.value.startswith("hf:")


def _is_peft(module: Any) -> bool:
    return is_a(module, "peft.peft_model", "PeftModel")


def is_hugging_face(source: Source) -> bool:
    inner = unwrapped(source.value)
    inner = inner.get_base_model() if _is_peft(inner) else inner
    return _is_named(source) or is_a(inner, "transformers.modeling_utils", "PreTrainedModel")


def gives_embedding(source: Source) -> bool:
    """Whether a sentence-transformers model's own embedding is wanted. By default it is."""
    if source.layers is None:
        return not source.forward and source.pool is None
    return EMBEDDING in source.layers


def is_sentence_transformer(source: Source) -> bool:
    """One that is named is opened as such only for its embedding."""
    if is_a(source.value, "sentence_transformers", "SentenceTransformer"):
        return not source.forward
    if not _is_named(source) or not gives_embedding(source):
        return False
    require("transformers", "torch", source.value)
    from twinlens.lens.backends.pytorch.hub import Checkpoint

    return Checkpoint(source.value.removeprefix("hf:"), source.value).embeds_sentences()


def check_peft(sources: Mapping[str, Source]) -> None:
    for name, source in sources.items():
        if _is_peft(adapted := unwrapped(source.value)):
            inside = adapted.get_base_model()
            if bases := [key for key, s in sources.items() if s.value is inside and not s.forward]:
                raise InputError(
                    f"PEFT put the adapter of {name} into {bases[0]} itself, so both would run "
                    "with it. Load a second copy of the base model, or deep-copy it beforehand."
                )
