"""A sentence-transformers model: its hidden states, and the embedding that it gives itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from twinlens.errors import InputError
from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.models.batches import TextPair
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.hooks import Site
from twinlens.lens.sources.models.pytorch.hugging_face import HubModel
from twinlens.lens.sources.models.pytorch.wrappers import gives_embedding
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import EMBEDDING


class SentenceModel(HubModel):
    def __init__(self, name: str, source: Source) -> None:
        self._whole = None if isinstance(source.value, str) else source.value
        inner = source.value if self._whole is None else self._whole.transformers_model
        if inner is None:
            raise InputError(f"{name} holds no Transformer. Pass its .encode as the subject.")
        others = tuple(layer for layer in source.layers or () if layer != EMBEDDING)
        self._embeds = gives_embedding(source)
        layers = others if self._embeds and source.layers else source.layers
        super().__init__(name, replace(source, value=inner, layers=layers))

    @property
    def whole(self) -> Any:
        if self._whole is None:
            self._whole = self._place.sentence_transformer()
        return self._whole

    @property
    def module(self) -> Any:
        return self.whole.transformers_model

    def release(self) -> None:
        if not self._given:
            self._whole = None

    @cached_property
    def own_tokenizer(self) -> Any:
        return self.whole.tokenizer

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        return int(self.whole.max_seq_length)

    @cached_property
    def prefix(self) -> str:
        if self.source.prefix is not None:
            return self.source.prefix
        own = self.whole.prompts.get(self.whole.default_prompt_name) or ""
        if own:
            self.notes.said.append(f"its default prefix {own!r}")
        return own

    def _texts(self, texts: Sequence[str]) -> dict[str, Any]:
        if not self._embeds:
            return super()._texts(texts)
        if isinstance(texts[0], TextPair | Chat):
            raise InputError(
                f"{self.name} embeds single texts. For others, pass layers='hidden.*'."
            )
        limit = {"text": {"max_length": self.max_tokens}}
        return dict(self.whole.preprocess(list(texts), self.prefix, processing_kwargs=limit))

    def _forward(self, batch: Any, with_logits: bool) -> Mapping[str, Any]:
        """What `encode` does, with the hidden states of the same pass."""
        if not self._embeds:
            return super()._forward(batch, with_logits)
        with (
            hooks.evaluating(self.whole, self.draw),
            hooks.configured(self.module.config, output_hidden_states=True),
        ):
            found = self.whole(dict(batch))
        embedding = found["sentence_embedding"][:, : self.whole.truncate_dim]
        return {"hidden_states": found.get("all_layer_embeddings"), EMBEDDING: embedding}

    def _site(self, layer: str, batch: Any) -> Site | None:
        return None if layer == EMBEDDING else super()._site(layer, batch)
