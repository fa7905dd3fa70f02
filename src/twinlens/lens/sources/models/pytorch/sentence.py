"""A sentence-transformers model: its hidden states, and the embedding that it gives itself."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.hooks import Site
from twinlens.lens.sources.models.pytorch.hugging_face import HubModel
from twinlens.lens.sources.models.pytorch.wrappers import EMBEDDING
from twinlens.lens.sources.source import Source

_TEXTS = "texts"


class SentenceModel(HubModel):
    def __init__(self, name: str, source: Source) -> None:
        self._whole = None if isinstance(source.value, str) else source.value
        inner = source.value if self._whole is None else self._whole.transformers_model
        if inner is None:
            raise InputError(f"{name} holds no Transformer. Pass its .encode as the subject.")
        others = tuple(layer for layer in source.layers or () if layer != EMBEDDING)
        super().__init__(name, replace(source, value=inner, layers=others))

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

    def _keywords(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in super()._keywords(inputs).items() if key != _TEXTS}

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        others = None if components is None else set(components) - {EMBEDDING}
        found = super().__call__(batch, others) if self.source.layers and others != set() else {}
        if components is None or EMBEDDING in components:
            if not isinstance(batch, Mapping) or _TEXTS not in batch:
                raise InputError(f"The embedding of {self.name} needs texts, not their tokens.")
            with hooks.evaluating(self.whole):
                found[EMBEDDING] = self.whole.encode(
                    batch[_TEXTS], prompt=self.prefix, batch_size=64, show_progress_bar=False
                )
        return found

    def _site(self, layer: str, batch: Any) -> Site | None:
        return None if layer == EMBEDDING else super()._site(layer, batch)
