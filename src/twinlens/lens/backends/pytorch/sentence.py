"""The backend for a sentence-transformers model: its hidden states, and its own embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from twinlens.errors import InputError
from twinlens.lens.backends.base import Component, ModelInfo, TextFormat
from twinlens.lens.backends.batches import TextPair
from twinlens.lens.backends.pytorch import hooks
from twinlens.lens.backends.pytorch.hugging_face import HuggingFaceBackend
from twinlens.lens.backends.pytorch.wrappers import gives_embedding
from twinlens.lens.components import EMBEDDING
from twinlens.lens.io.chats import PartlyScored
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source


class SentenceBackend(HuggingFaceBackend):
    def __init__(self, name: str, source: Source, notes: Notes, memory: int | None) -> None:
        self._pipeline = None if isinstance(source.value, str) else source.value
        inner = source.value if self._pipeline is None else self._pipeline.transformers_model
        if inner is None:
            raise InputError(f"{name} holds no Transformer. Pass its .encode as the subject.")
        others = tuple(layer for layer in source.layers or () if layer != EMBEDDING)
        self._embeds = gives_embedding(source)
        layers = others if self._embeds and source.layers else source.layers
        super().__init__(name, replace(source, value=inner, layers=layers), notes, memory)

    @property
    def _whole(self) -> Any:
        if self._pipeline is None:
            self._pipeline = self._checkpoint.sentence_transformer()
        return self._pipeline

    @property
    def module(self) -> Any:
        return self._whole.transformers_model

    def release(self) -> None:
        if not self._given:
            self._pipeline = None

    def _described(self) -> ModelInfo:
        modes = [getattr(module, "pooling_mode", ()) for module in self._whole]
        pooling = " and ".join(np.concatenate([np.ravel(each) for each in modes]).tolist())
        return replace(super()._described(), on_request=[], pooling=pooling)

    def _declared_components(self) -> dict[str, Component]:
        return {} if self._embeds else super()._declared_components()

    def _text_format(self) -> TextFormat:
        whole = self._whole
        return replace(
            super()._text_format(),
            max_tokens=int(whole.max_seq_length),
            default_prefix=whole.prompts.get(whole.default_prompt_name) or "",
        )

    def tokenizer(self) -> Any:
        return self._whole.tokenizer

    def prepare(self, texts: Sequence[str], prefix: str, max_tokens: int) -> dict[str, Any] | None:
        if not self._embeds:
            return None
        if isinstance(texts[0], TextPair | PartlyScored):
            raise InputError(
                f"{self._name} embeds single texts. For others, pass layers='hidden.*'."
            )
        limit = {"text": {"max_length": max_tokens}}
        return dict(self._whole.preprocess(list(texts), prefix, processing_kwargs=limit))

    def _forward(self, batch: Any, with_logits: bool) -> Mapping[str, Any]:
        """What `encode` does, with the hidden states of the same pass."""
        if not self._embeds:
            return super()._forward(batch, with_logits)
        with (
            hooks.evaluating(self._whole, seed=None, gradients=torch.is_grad_enabled()),
            hooks.configured(self.module.config, output_hidden_states=True),
        ):
            found = self._whole(dict(batch))
        embedding = found["sentence_embedding"][:, : self._whole.truncate_dim]
        return {"hidden_states": found.get("all_layer_embeddings"), EMBEDDING: embedding}
