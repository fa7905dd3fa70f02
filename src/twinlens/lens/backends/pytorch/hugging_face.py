"""The backend for a Hugging Face model, which describes itself and returns its hidden states."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from twinlens.errors import InputError
from twinlens.lens.backends.base import (
    DECODED,
    HEAD_INPUT,
    MASKED,
    NEXT,
    Component,
    Edit,
    Head,
    ModelBatch,
    ModelInfo,
    TextFormat,
)
from twinlens.lens.backends.batches import DECODER_TARGETS, as_given, is_texts, rows_of, shortened
from twinlens.lens.backends.heads import AUDIO_INPUTS, class_names, declared_outputs, is_classifier
from twinlens.lens.backends.infer import gap
from twinlens.lens.backends.pytorch import hooks, known, token_tensors
from twinlens.lens.backends.pytorch.decoding import through_cache
from twinlens.lens.backends.pytorch.generating import greedy
from twinlens.lens.backends.pytorch.head import OutputLayer, before
from twinlens.lens.backends.pytorch.hooks import Site, sources_of
from twinlens.lens.backends.pytorch.hub import Checkpoint, Loaded
from twinlens.lens.backends.pytorch.mapped import MappedWeights
from twinlens.lens.backends.pytorch.module import TorchBackend, module_info
from twinlens.lens.backends.pytorch.precision import decompressed
from twinlens.lens.backends.pytorch.wrappers import unwrapped
from twinlens.lens.backends.settings import settings_of_config, shape_of_config
from twinlens.lens.components import EMBEDDING, LAST_STATE, LOGITS
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.support.memory import tolerating
from twinlens.support.patterns import select

_STATES = {
    "hidden_states": "hidden",
    "encoder_hidden_states": "hidden",
    "decoder_hidden_states": "decoder.hidden",
}
_TOWERS = {"input_ids": "text_model", "pixel_values": "vision_model"}
_PROJECTIONS = {"text_model": "text_projection", "vision_model": "visual_projection"}


class HuggingFaceBackend(TorchBackend):
    def __init__(self, name: str, source: Source, notes: Notes, memory: int | None) -> None:
        self._given = not isinstance(source.value, str)
        self._loaded: Loaded | None = None
        if self._given:
            self._loaded = Loaded(decompressed(unwrapped(source.value), copy=True), None)
        spec = (
            self._loaded.module.name_or_path if self._loaded else source.value.removeprefix("hf:")
        )
        self._checkpoint = Checkpoint(spec, name, source=source, memory=memory)
        self._traced: Mapping[str, Site | None] = {}
        super().__init__(name, source, notes)

    # Its weights

    @property
    def module(self) -> Any:
        if self._loaded is None:
            self._loaded = self._checkpoint.load(self._notes)
        return self._loaded.module

    @property
    def _weights(self) -> MappedWeights | None:
        return self._loaded.weights if self._loaded else None

    @property
    def _core(self) -> Any:
        """The model itself, inside any PEFT adapter."""
        module = self.module
        is_core = isinstance(module, transformers.PreTrainedModel)
        return module if is_core else module.get_base_model()

    @property
    def _text_config(self) -> Any:
        return getattr(self._core.config, "text_config", None) or self._core.config

    def release(self) -> None:
        if self._weights:
            self._weights.release()
        elif not self._given:
            self._loaded = None

    def _evaluating(
        self, batch: ModelBatch, *, gradients: bool = False
    ) -> AbstractContextManager[None]:
        self._hold_weights()
        return super()._evaluating(batch, gradients=gradients)

    def _hold_weights(self) -> None:
        if self._weights:
            with torch.inference_mode(False):
                self._weights.hold()

    # What it is

    def _described(self) -> ModelInfo:
        core, source = self._core, self._source
        info, kind = module_info(self.module, source), type(core).__name__
        self._parameters = set(inspect.signature(core.forward).parameters)
        labels = getattr(core.config, "num_labels", 0)
        problem = getattr(core.config, "problem_type", None)
        outputs, multi_label = declared_outputs(kind, problem, labels)
        reads_text = "input_ids" in self._parameters or source.tokenizer is not None
        components = self._declared_components()
        return replace(
            info,
            components=components,
            bottleneck_layers=known.hidden_states(core) if components else [],
            on_request=[LAST_STATE, EMBEDDING],
            takes="anything" if source.forward else "keywords",
            main_input=str(core.main_input_name),
            text=self._text_format() if reads_text else None,
            reads_images="pixel_values" in self._parameters,
            outputs=outputs if info.outputs == "scores" else info.outputs,
            multi_label=multi_label,
            classes=class_names(kind, getattr(core.config, "id2label", None) or {}),
            predicts=_predicts(kind, core),
            output_fault=_output_fault(kind, self._name),
            weight_bytes=self._weights.bytes if self._weights else info.weight_bytes,
            releasable=not self._given,
            self_contained=not self._given,
            settings={
                **settings_of_config(self._text_config),
                **shape_of_config(core.config.to_dict()),
            },
        )

    def _declared_components(self) -> dict[str, Component]:
        source = self._source
        options = source.forward, source.mask, source.feature_axis
        as_usual = all(option is None for option in options) and source.pool != "flatten"
        as_usual = as_usual and source.outputs in (None, "scores")
        whole = self.module is self._core and not self._checkpoint.missing
        if not (as_usual and whole) or self._patterns:
            return {}
        states = known.hidden_states(self._core)
        return known.declared_components(self._core, self._chosen(states)) if states else {}

    def _text_format(self) -> TextFormat:
        config, adapter = self._text_config, getattr(self.module, "active_peft_config", None)
        vocabulary, start = (getattr(config, name, None) for name in ("vocab_size", "bos_token_id"))
        padding = getattr(config, "pad_token_id", None) or 0
        # SigLIP reads a text's embedding at its last position, padding or not.
        padded = str(config.model_type).startswith("siglip")
        return TextFormat(
            max_tokens=token_tensors.most_tokens(self._core, config),
            pad_token=None if padded else padding if 0 <= padding < (vocabulary or np.inf) else 0,
            declared_padding=getattr(config, "pad_token_id", None),
            fixed_length=getattr(config, "max_position_embeddings", None) if padded else None,
            start_token=start if isinstance(start, int) else None,
            virtual_tokens=getattr(adapter, "num_virtual_tokens", None) or 0,
            vocabulary_rows=vocabulary,
            stop_tokens=_stop_tokens(self._core),
        )

    def tokenizer(self) -> Any:
        return self._checkpoint.tokenizer()

    def image_processor(self) -> Any:
        return self._checkpoint.image_processor()

    def audio_processor(self) -> Any:
        if self.info.main_input not in AUDIO_INPUTS:
            raise InputError(f"{self._name} reads no audio.")
        return self._checkpoint.audio_processor()

    # Its layers

    @property
    def _patterns(self) -> list[str]:
        """Those for modules. Hidden states come from the model's own outputs."""
        return [pattern for pattern in super()._patterns if not _names_states(pattern)]

    @cached_property
    def _layers(self) -> list[str]:
        return [] if self._source.layers is None else super()._layers

    def _chosen(self, states: Collection[str]) -> list[str]:
        if self._source.layers is None:
            return list(states)
        return select(states, list(filter(_names_states, self._source.layers)), self._name)

    def channels_first(self, name: str, axes: int) -> bool | None:
        if axes == 3 and (name in (LOGITS, LAST_STATE) or _names_states(name)):
            return False
        return super().channels_first(name, axes)

    def _site(self, layer: str, batch: ModelBatch) -> Site | None:
        """A model returns its hidden states without saying where they came from, so one short call
        is traced to find out."""
        if not (_names_states(layer) or layer in (LAST_STATE, EMBEDDING)):
            return super()._site(layer, batch)
        if not self._traced:
            few = shortened(rows_of(batch.inputs, [0]))
            with self._evaluating(batch):
                inputs = self._on_device(few)
                self._traced = sources_of(
                    self.module, lambda: _states(self._forward(inputs, False))
                )
        return self._traced.get(layer)

    # Running

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        if record is not None and HEAD_INPUT in record:
            return self._run_to_the_head(batch, record, edit)
        found = super().run(batch, record, edit)
        if lack := self._checkpoint.lack_in(found):
            self.info = replace(self.info, output_fault=lack)
        return found

    def _run_to_the_head(
        self, batch: ModelBatch, record: Collection[str], edit: Edit | None
    ) -> dict[str, np.ndarray]:
        """Its `logits` are then those of the first position alone."""
        given: list[np.ndarray] = []

        def keep(states: torch.Tensor) -> torch.Tensor:
            given.append(hooks.to_array(states, copy=True))
            return states[:, :1]

        with before(self._core.get_output_embeddings(), keep):
            found = super().run(batch, {*record, LOGITS}, edit)
        return found | {HEAD_INPUT: given[-1]}

    def head(self, batch: ModelBatch) -> Head | None:
        layer = self._core.get_output_embeddings()
        if type(layer) is not nn.Linear or self._source.forward or layer.weight.is_meta:
            return None
        weight = self._weights.stored(layer, "weight") if self._weights else layer.weight
        head = OutputLayer.of(self._core, self._text_config, weight)
        with tolerating(RuntimeError, ValueError, IndexError):
            found = self._run_to_the_head(batch, [], None)
            made = hooks.to_array(head(found[HEAD_INPUT][:, 0]))
            return head if gap(made[:, None], found[LOGITS]) <= self.info.tolerance else None
        return None

    def generate(
        self, prompts: Sequence[np.ndarray], most_tokens: int, stop_token: int | None
    ) -> list[tuple[list[int], bool]]:
        module = self.module
        self._hold_weights()
        return greedy(module, prompts, most_tokens, stop_token)

    def decode(self, ids: np.ndarray, prompt_tokens: int) -> np.ndarray | None:
        virtual = self.info.text and self.info.text.virtual_tokens
        if self.info.predicts != NEXT or self._source.forward or virtual:
            return None
        module = self.module
        self._hold_weights()
        return through_cache(module, self._core, ids, prompt_tokens)

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        fields = self._forward(batch, with_logits)
        states = _states(fields)
        hidden = [name for name in states if _names_states(name)]
        if not self.info.bottleneck_layers:
            self.info = replace(self.info, bottleneck_layers=hidden)
        found = {name: states[name] for name in self._chosen(hidden)}
        if LOGITS not in fields and LAST_STATE in states and hidden[-1] in found:
            found[LAST_STATE] = states[LAST_STATE]
        for name in (EMBEDDING, LOGITS):
            if isinstance(fields.get(name), torch.Tensor) and fields[name].ndim <= 3:
                found[name] = fields[name]
        return found

    def _forward(self, batch: Any, with_logits: bool) -> Mapping[str, Any]:
        # A decoder that classifies refuses any batch unless it has a padding token. No id is -1.
        config, source = self._core.config, self._source
        classifies = "SequenceClassification" in type(self._core).__name__
        lend = classifies and getattr(config, "pad_token_id", 0) is None
        with hooks.configured(config, **{"pad_token_id": -1} if lend else {}):
            if source.forward:
                given = as_given(batch, source.prefix or "") if is_texts(batch) else batch
                output = source.forward(source.value if self._given else self.module, given)
                return output if isinstance(output, Mapping) else {LOGITS: output}
            options = self._options(batch)
            if tower := self._tower(options):
                return self._through_tower(tower, options)
            whole = with_logits or self._layers or self.module is not self._core
            whole = whole or any(hasattr(self._core, name) for name in _PROJECTIONS.values())
            fields = dict((self.module if whole else self._core.base_model)(**options))
        projected = (fields[name] for name in ("image_embeds", "text_embeds") if name in fields)
        return fields | {EMBEDDING: next(projected, None)}

    def _options(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        config = self._core.config
        options = self._keywords({key: x for key, x in batch.items() if key != DECODER_TARGETS})
        if "input_ids" in options and getattr(config, "use_cache", False):
            options["use_cache"] = False
        writes = config.is_encoder_decoder and "decoder_input_ids" in self._parameters
        if writes and "decoder_input_ids" not in options:
            if (targets := batch.get(DECODER_TARGETS)) is None:
                if "input_ids" not in options:
                    raise InputError(f"{self._name} needs targets. Put labels in each batch.")
                self._notes.say("its decoder asked to write the input out again")
                targets = options["input_ids"]
            options["decoder_input_ids"] = token_tensors.one_step_behind(self._core, targets)
        return options | {"output_hidden_states": True, "return_dict": True}

    def _tower(self, options: Mapping[str, Any]) -> str | None:
        """Of a model like CLIP, the one that fits the batch."""
        if self.info.predicts or not all(hasattr(self._core, name) for name in _TOWERS.values()):
            return None
        given = [tower for key, tower in _TOWERS.items() if key in options]
        if len(given) > 1:
            raise InputError(f"{self._name} has two towers. Give it texts or images, not both.")
        self._notes.say(f"its {given[0]}")
        return given[0]

    def _through_tower(self, tower: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
        fields = dict(getattr(self._core, tower)(**options))
        projection = getattr(self._core, _PROJECTIONS[tower], None)
        if isinstance(projection, nn.Linear) and "pooler_output" in fields:
            fields[EMBEDDING] = projection(fields["pooler_output"])
        return fields


def _states(fields: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Some models, such as ViT, normalise their last hidden state only for `last_hidden_state`."""
    states = {
        f"{prefix}.{number}": state
        for key, prefix in _STATES.items()
        for number, state in enumerate(fields.get(key) or ())
        if isinstance(state, torch.Tensor)
    }
    final, last = fields.get(LAST_STATE), next(reversed(states.values()), None)
    if final is not None and last is not None and final is not last and final.shape == last.shape:
        states[LAST_STATE] = final
    return states


def _names_states(pattern: str) -> bool:
    return pattern.startswith(("hidden", "decoder.hidden"))


def _stop_tokens(model: Any) -> list[int]:
    """One that is suppressed is never written, so it stops nothing."""
    config = getattr(model, "generation_config", None)
    declared, suppressed = (getattr(config, x, None) for x in ("eos_token_id", "suppress_tokens"))
    listed = [] if declared is None else np.ravel(declared).tolist()
    return [token for token in listed if token not in (suppressed or ())]


def _predicts(kind: str, model: Any) -> str | None:
    if is_classifier(kind):
        return None
    if "MaskedLM" in kind or kind.startswith(("XLMWith", "FlaubertWith")):
        return NEXT if getattr(model.config, "causal", False) else MASKED
    if model.config.is_encoder_decoder:
        return DECODED
    return NEXT if model.can_generate() else None


def _output_fault(kind: str, name: str) -> str:
    if kind.startswith("XLNetLM"):
        return f"{name} sees each token that it predicts, unless it is given an order"
    detects = "ObjectDetection" in kind or "Segmentation" in kind
    return f"{name} predicts a set of objects, in no fixed order" if detects else ""
