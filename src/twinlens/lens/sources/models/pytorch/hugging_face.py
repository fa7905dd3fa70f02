"""A Hugging Face model, which reads texts or images itself and returns its hidden states."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from twinlens.errors import InputError
from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.files.images import open_image
from twinlens.lens.sources.models import tokenising
from twinlens.lens.sources.models.batches import (
    ASKED,
    SCORED,
    TARGETS,
    as_given,
    changed,
    field_of,
    inputs_of,
    is_raw,
    is_texts,
    rows_of,
    targets_of,
)
from twinlens.lens.sources.models.deferred import HEAD_INPUT
from twinlens.lens.sources.models.model import MASKED, NEXT
from twinlens.lens.sources.models.pytorch import hooks, token_tensors, writing
from twinlens.lens.sources.models.pytorch.head import Head, before
from twinlens.lens.sources.models.pytorch.hooks import Site, sources_of
from twinlens.lens.sources.models.pytorch.hub import Place
from twinlens.lens.sources.models.pytorch.module import TorchModel
from twinlens.lens.sources.models.pytorch.wrappers import unwrapped
from twinlens.lens.sources.models.text_model import TextModel
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import EMBEDDING, LOGITS, NO_LABEL, Outputs
from twinlens.support.patterns import select

_STATES = {
    "hidden_states": "hidden",
    "encoder_hidden_states": "hidden",
    "decoder_hidden_states": "decoder.hidden",
}
_DECODER_TARGETS = "decoder_targets"


class HubModel(TorchModel, TextModel):
    def __init__(self, name: str, source: Source, gguf: str | None = None) -> None:
        super().__init__(name, source)
        self._given = not isinstance(source.value, str)
        self._loaded = unwrapped(source.value) if self._given else None
        spec = (
            self._loaded.name_or_path
            if self._loaded is not None
            else source.value.removeprefix("hf:")
        )
        self._place = Place(spec, name, source=source, gguf=gguf)
        self.reads_text = not source.forward
        self._traced: Mapping[str, Site | None] = {}
        self._withheld = {ASKED, SCORED, TARGETS, _DECODER_TARGETS}
        """The keys of a batch that are not for the model."""
        self._head = Head()

    @property
    def module(self) -> Any:
        if self._loaded is None:
            self._loaded = self._place.model(self.notes)
        return self._loaded

    @property
    def _core(self) -> Any:
        """The model itself, inside any PEFT adapter."""
        module = self.module
        return (
            module if isinstance(module, transformers.PreTrainedModel) else module.get_base_model()
        )

    def release(self) -> None:
        if not self._given:
            self._loaded = None

    @cached_property
    def _kind(self) -> str:
        return type(self._core).__name__

    @cached_property
    def _parameters(self) -> Collection[str]:
        return set(inspect.signature(self._core.forward).parameters)

    @cached_property
    def _text_config(self) -> Any:
        config = self._core.config
        return getattr(config, "text_config", None) or config

    # Text and images

    @cached_property
    def own_tokenizer(self) -> Any:
        if self.source.tokenizer is not None:
            return self.source.tokenizer
        if "input_ids" not in self._parameters:
            raise InputError(
                f"{self.name} does not read text. Give it images, or batches of tensors."
            )
        return self._place.tokenizer()

    @cached_property
    def tokenizer(self) -> Any:
        """That of a GGUF file is rebuilt, and may split text otherwise than its original does."""
        if not self._place.gguf or self.source.tokenizer is not None:
            return self.own_tokenizer
        try:
            own = self.own_tokenizer
        except InputError:
            return self._borrowed_tokenizer()
        files = [m.name for m in self.others if isinstance(m, HubModel) and m._place.gguf]
        for name, other in self._others_tokenizers().items():
            if other.get_vocab().items() <= own.get_vocab().items() and name not in files:
                self.notes.said.append(f"with the tokeniser of {name}, whose tokens are the same")
                return other
        return own

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        return token_tensors.most_tokens(self._core, self._text_config, self.tokenizer)

    @property
    def start_tokens(self) -> set[int]:
        declared = getattr(self._text_config, "bos_token_id", None)
        return super().start_tokens | ({declared} if isinstance(declared, int) else set())

    def answered(self, chats: Sequence[Chat], most_tokens: int) -> list[Chat]:
        writes = self.predicts == NEXT and not self.source.forward
        return writing.answered(self, chats, most_tokens) if writes else super().answered(chats, 0)

    @cached_property
    def keeps_padding(self) -> bool:  # type: ignore[override]
        """SigLIP reads a text's embedding at its last position, padding or not."""
        return str(self._text_config.model_type).startswith("siglip")

    @cached_property
    def virtual_tokens(self) -> int:  # type: ignore[override]
        adapter = getattr(self.module, "active_peft_config", None)
        return getattr(adapter, "num_virtual_tokens", None) or 0

    @cached_property
    def _processor(self) -> Any:
        if "pixel_values" not in self._parameters:
            raise InputError(f"{self.name} does not read images. Give it a file of text.")
        return self._place.image_processor()

    def encode(self, content: Any) -> Any:
        if self.source.forward:
            return super().encode(content)
        given, targets = inputs_of(content), targets_of(content)
        if hasattr(given, "iloc"):
            raise InputError("The inputs are a data frame. Pass its column of texts.")
        if is_texts(targets) and any(" " in text for text in targets):
            raise InputError(
                "A batch has two columns of texts, and the second may be labels. Give pairs as a "
                "list of tuples, or labels as numbers."
            )
        if is_raw(given):
            return self._texts(given) if isinstance(given[0], str) else self._images(given)
        batch = dict(given) if isinstance(given, Mapping) else {self._input_name(given): given}
        if "pixel_mask" in batch and not batch["pixel_mask"].all():
            raise InputError(
                f"The images given to {self.name} are padded, and their padding would count. Give "
                "them as pictures or files, or one to a batch."
            )
        if self.virtual_tokens and "input_ids" in batch:
            batch.setdefault("attention_mask", torch.ones(batch["input_ids"].shape).long())
        if getattr(targets, "ndim", 0) == 2:
            batch = self._with_labels(batch, targets)
        padded = "input_ids" in batch and "attention_mask" in batch and not self.keeps_padding
        return token_tensors.with_padding_last(batch) if padded else batch

    def _with_labels(self, batch: dict[str, Any], given: Any) -> dict[str, Any]:
        """They are what a decoder is to write."""
        if not self.predicts or not self._core.config.is_encoder_decoder:
            return super()._with_labels(batch, given)
        labels, ids = torch.as_tensor(given), batch.get("decoder_input_ids")
        ids = token_tensors.one_step_behind(self._core, labels) if ids is None else ids
        padding = getattr(self._text_config, "pad_token_id", None)
        labels = labels if padding is None else labels.masked_fill(labels == padding, NO_LABEL)
        return batch | {"decoder_input_ids": ids, _DECODER_TARGETS: labels}

    def targets(self, batch: Any) -> np.ndarray | None:
        if field_of(batch, "decoder_input_ids") is None:
            return super().targets(batch)
        return to_numpy(batch[_DECODER_TARGETS], "labels") if _DECODER_TARGETS in batch else None

    def _input_name(self, tensor: Any) -> str:
        pictures = getattr(tensor, "ndim", 0) == 4 and "pixel_values" in self._parameters
        return "pixel_values" if pictures else str(self._core.main_input_name)

    def _texts(self, texts: Sequence[str]) -> dict[str, Any]:
        found, config = self._tokenised(texts), self._text_config
        if self.keeps_padding:
            self._withheld |= {"attention_mask"} - found.keys()
            self.notes.said.append(f"padded to {config.max_position_embeddings} tokens, as trained")
            return tokenising.padded(
                found, self.tokenizer.pad_token_id, config.max_position_embeddings
            )
        padding = getattr(config, "pad_token_id", None) or 0
        return tokenising.padded(
            found, padding if 0 <= padding < getattr(config, "vocab_size", np.inf) else 0
        )

    def _images(self, images: Sequence[Any]) -> dict[str, torch.Tensor]:
        batch = dict(self._processor(list(map(open_image, images)), return_tensors="pt"))
        self.one_at_a_time |= "pixel_mask" in batch
        return batch

    def mask(self, batch: Any, component: str = "") -> np.ndarray | None:
        """A decoder that is given inputs of its own has its own padding."""
        decoded = component == LOGITS or "decoder" in component
        if not decoded or self.source.mask or field_of(batch, "decoder_input_ids") is None:
            return super().mask(batch)
        if (targets := self.targets(batch)) is not None:
            return np.asarray(targets != NO_LABEL)
        own = field_of(batch, "decoder_attention_mask")
        return None if own is None else to_numpy(own, "The mask").astype(bool)

    # Outputs

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        if "Classification" in self._kind or "Detection" in self._kind:
            names = [str(name) for _, name in sorted((self._core.config.id2label or {}).items())]
            return names if names and not re.fullmatch(r"LABEL_\d+", names[0]) else None
        if not self.vocabulary:
            return None
        return tokenising.names(
            self.tokenizer, getattr(self._text_config, "vocab_size", self.vocabulary)
        )

    @cached_property
    def predicts(self) -> str | None:  # type: ignore[override]
        if "Classification" in self._kind or "Detection" in self._kind:
            return None
        if "MaskedLM" in self._kind or self._kind.startswith(("XLMWith", "FlaubertWith")):
            return NEXT if getattr(self._core.config, "causal", False) else MASKED
        if self._core.config.is_encoder_decoder:
            return "its own token"
        return NEXT if self._core.can_generate() else None

    @cached_property
    def output_fault(self) -> str:  # type: ignore[override]
        if self._kind.startswith("XLNetLM"):
            return f"{self.name} sees each token that it predicts, unless it is given an order"
        detects = "ObjectDetection" in self._kind or "Segmentation" in self._kind
        return f"{self.name} predicts a set of objects, in no fixed order" if detects else ""

    @property
    def multi_label(self) -> bool:  # type: ignore[override]
        return self._problem == "multi_label_classification"

    @property
    def outputs(self) -> Outputs:
        regresses = self._problem == "regression" and super().outputs == "scores"
        return "values" if regresses else super().outputs

    @cached_property
    def _problem(self) -> str | None:
        """As transformers takes it, to choose a loss."""
        if not self._kind.endswith("Classification") or "Token" in self._kind:
            return None
        config = self._core.config
        return config.problem_type or ("regression" if config.num_labels == 1 else None)

    # Running

    def _keywords(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {k: x for k, x in super()._keywords(inputs).items() if k not in self._withheld}

    @property
    def _patterns(self) -> list[str]:
        """Those for modules. Hidden states come from the model's own outputs."""
        return [pattern for pattern in super()._patterns if not _names_states(pattern)]

    @cached_property
    def layers(self) -> list[str]:
        return [] if self.source.layers is None else super().layers

    def channels_first(self, name: str, axes: int) -> bool | None:
        if axes == 3 and (name == LOGITS or _names_states(name)):
            return False
        return super().channels_first(name, axes)

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        if HEAD_INPUT not in (components or ()):
            found = super().__call__(batch, components)
            self.output_fault = self._place.lack_in(found) or self.output_fault
            return found
        given: list[np.ndarray] = []

        def keep(states: torch.Tensor) -> torch.Tensor:
            given.append(hooks.to_array(states, copy=True))
            return states[:, :1]

        with before(self._core.get_output_embeddings(), keep):
            found = super().__call__(batch, {*(components or ()), LOGITS})
        return found | {HEAD_INPUT: given[-1]}

    def head(self, states: np.ndarray, batch: Any) -> np.ndarray:
        token = changed(rows_of(batch, [0]), lambda column: column[:, :1])
        layer = self._core.get_output_embeddings()
        return self._head.scores(layer, states, lambda: self(token, [LOGITS])[LOGITS])

    def _site(self, layer: str, batch: Any) -> Site | None:
        return self._sites(batch)[layer] if _names_states(layer) else super()._site(layer, batch)

    def totals(self, batch: Any) -> list[str]:
        return list(self._sites(batch))

    def _sites(self, batch: Any) -> Mapping[str, Site | None]:
        """A model returns its hidden states without saying where they came from, so one call is
        traced to find out."""
        if not self._traced:
            with hooks.evaluating(self.module, self.draw):
                batch = self._on_device(batch)
                self._traced = sources_of(self.module, lambda: _states(self._forward(batch, False)))
        return self._traced

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        fields = self._forward(batch, with_logits)
        states = _states(fields)
        if self.source.layers is not None:
            chosen = select(states, list(filter(_names_states, self.source.layers)), self.name)
            states = {name: states[name] for name in chosen}
        for name in (EMBEDDING, LOGITS):
            if isinstance(fields.get(name), torch.Tensor) and fields[name].ndim <= 3:
                states[name] = fields[name]
        return states

    def _forward(self, batch: Any, with_logits: bool) -> Mapping[str, Any]:
        # A decoder that classifies refuses any batch unless it has a padding token. No id is -1.
        config = self._core.config
        lend = "SequenceClassification" in self._kind and getattr(config, "pad_token_id", 0) is None
        with hooks.configured(config, **{"pad_token_id": -1} if lend else {}):
            if self.source.forward:
                given = as_given(batch, self.prefix) if is_texts(batch) else batch
                output = self.source.forward(
                    self.source.value if self._given else self.module, given
                )
            else:
                options = self._keywords(batch) | {
                    "output_hidden_states": True,
                    "return_dict": True,
                }
                output = self._entry(options, with_logits)(**options | self._extras(options))
        return output if isinstance(output, Mapping) else {LOGITS: output}

    def _entry(self, options: Mapping[str, Any], with_logits: bool) -> Any:
        """The whole model; its body, if that will do; or the tower of CLIP that fits the batch."""
        towers = {"input_ids": "text_model", "pixel_values": "vision_model"}
        if all(hasattr(self._core, tower) for tower in towers.values()) and not self.predicts:
            if len(given := [tower for key, tower in towers.items() if key in options]) > 1:
                raise InputError(f"{self.name} has two towers. Give it texts or images, not both.")
            self.notes.said.append(f"its {given[0]}")
            return getattr(self._core, given[0])
        whole = with_logits or self.layers or self.module is not self._core
        return self.module if whole else self._core.base_model

    def _extras(self, options: Mapping[str, Any]) -> dict[str, Any]:
        config = self._core.config
        extras: dict[str, Any] = {}
        if "input_ids" in options and getattr(config, "use_cache", False):
            extras["use_cache"] = False
        writes = config.is_encoder_decoder and "decoder_input_ids" in self._parameters
        if writes and "decoder_input_ids" not in options:
            if "input_ids" not in options:
                raise InputError(f"{self.name} needs targets. Put labels in each batch.")
            self.notes.said.append("its decoder asked to write the input out again")
            extras["decoder_input_ids"] = token_tensors.one_step_behind(
                self._core, options["input_ids"]
            )
        return extras


def _states(fields: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{number}": state
        for key, prefix in _STATES.items()
        for number, state in enumerate(fields.get(key) or ())
        if isinstance(state, torch.Tensor)
    }


def _names_states(pattern: str) -> bool:
    return pattern.startswith(("hidden", "decoder.hidden"))
