"""A sentence-transformers model: its hidden states, and the embedding that it gives itself."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.sources.models.batches import TextPair
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.hooks import Site
from twinlens.lens.sources.models.pytorch.hugging_face import HubModel
from twinlens.lens.sources.models.pytorch.wrappers import EMBEDDING, gives_embedding
from twinlens.lens.sources.source import Source

_TEXTS = "texts"


class SentenceModel(HubModel):
    def __init__(self, name: str, source: Source) -> None:
        self._whole = None if isinstance(source.value, str) else source.value
        inner = source.value if self._whole is None else self._whole.transformers_model
        if inner is None:
            raise InputError(f"{name} holds no Transformer. Pass its .encode as the subject.")
        others = tuple(layer for layer in source.layers or () if layer != EMBEDDING)
        self._embeds = gives_embedding(source)
        layers = others if self._embeds else source.layers
        super().__init__(name, replace(source, value=inner, layers=layers))
        self._withheld.add(_TEXTS)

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
    def tokenizer(self) -> Any:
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
        return super()._texts(texts) | {_TEXTS: list(texts)}

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        others = None if components is None else set(components) - {EMBEDDING}
        inside = self.source.layers != () and others != set()
        found = super().__call__(batch, others) if inside else {}
        if self._embeds and (components is None or EMBEDDING in components):
            found[EMBEDDING] = self._embedding(batch.get(_TEXTS))
            self._check_weights(found)
        return found

    def _embedding(self, texts: Sequence[str] | None) -> np.ndarray:
        if texts is None or isinstance(texts[0], TextPair):
            raise InputError(
                f"The embedding of {self.name} needs single texts, not tokens or pairs. Give "
                "those, or pass layers='hidden.*'."
            )
        whole, limit = self.whole, self.whole.max_seq_length
        with hooks.evaluating(whole, self.draw), ExitStack() as undo:
            if self.max_tokens != limit:
                undo.callback(setattr, whole, "max_seq_length", limit)
                whole.max_seq_length = self.max_tokens
            return np.asarray(
                whole.encode(texts, prompt=self.prefix, batch_size=64, show_progress_bar=False)
            )

    def _site(self, layer: str, batch: Any) -> Site | None:
        return None if layer == EMBEDDING else super()._site(layer, batch)
