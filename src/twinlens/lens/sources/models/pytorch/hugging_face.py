"""A Hugging Face model, which reads texts or images itself and returns its hidden states."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from twinlens.errors import InputError
from twinlens.lens.sources.files.images import open_image
from twinlens.lens.sources.models.batches import changed, field_of, inputs_of, is_raw, rows_of
from twinlens.lens.sources.models.deferred import HEAD_INPUT
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.hooks import Site, sources_of
from twinlens.lens.sources.models.pytorch.hub import Place
from twinlens.lens.sources.models.pytorch.module import TorchModel
from twinlens.lens.sources.models.pytorch.wrappers import unwrapped
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import LOGITS
from twinlens.support.patterns import select

_STATES = {
    "hidden_states": "hidden",
    "encoder_hidden_states": "hidden",
    "decoder_hidden_states": "decoder.hidden",
}
_NO_LIMIT = 10**6  # a tokeniser without a limit gives a huge number for it


class HubModel(TorchModel):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source)
        self._given = not isinstance(source.value, str)
        self._loaded = unwrapped(source.value) if self._given else None
        spec = (
            self._loaded.name_or_path
            if self._loaded is not None
            else source.value.removeprefix("hf:")
        )
        self._place = Place(spec, name)
        self.reads_text = not source.forward
        self._traced: Mapping[str, Site | None] = {}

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
    def tokenizer(self) -> Any:
        if self.source.tokenizer is not None:
            return self.source.tokenizer
        if "input_ids" not in self._parameters:
            raise InputError(
                f"{self.name} does not read text. Give it images, or batches of tensors."
            )
        return self._place.tokenizer()

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        positions = getattr(self._text_config, "max_position_embeddings", None) or 0
        positions = positions if positions > 0 else _NO_LIMIT  # XLNet's is -1
        embeddings = getattr(self._core.base_model, "embeddings", None)
        table = getattr(embeddings, "position_embeddings", None)
        if (reserved := getattr(table, "padding_idx", None)) is not None:
            positions -= reserved + 1  # RoBERTa counts positions from just after its padding
        return int(min(self.tokenizer.model_max_length, positions, _NO_LIMIT))

    def tokens(self, texts: Sequence[str], *, cut: bool = True) -> list[list[int]]:
        return list(self._tokenised(texts, cut=cut)["input_ids"])

    def _tokenised(self, texts: Sequence[str], *, cut: bool = True) -> Any:
        limit = {"truncation": True, "max_length": self.max_tokens} if cut else {"verbose": False}
        return self.tokenizer([self.prefix + text for text in texts], **limit)

    @cached_property
    def prefix(self) -> str:
        return self.source.prefix or ""

    def spans(self, text: str) -> list[tuple[int, int]]:
        if not self.tokenizer.is_fast:
            raise InputError(
                f"The tokeniser of {self.name} does not say where its tokens lie, so it has no "
                "words. Use pool='mean'."
            )
        found = self.tokenizer(self.prefix + text, return_offsets_mapping=True, verbose=False)
        if len(found["input_ids"]) > self.max_tokens and self.tokenizer.truncation_side != "right":
            raise InputError(
                f"{self.name} cuts long texts at their start, so their words would not line up. "
                "Shorten them, or set its tokeniser's truncation_side to 'right'."
            )
        shift = len(self.prefix)
        return [(max(0, a - shift), max(0, b - shift)) for a, b in found["offset_mapping"]]

    @cached_property
    def _processor(self) -> Any:
        if "pixel_values" not in self._parameters:
            raise InputError(f"{self.name} does not read images. Give it a file of text.")
        return self._place.image_processor()

    def encode(self, content: Any) -> Any:
        """Padding always goes on the right, where it shifts no position."""
        if self.source.forward:
            return super().encode(content)
        given = inputs_of(content)
        if hasattr(given, "iloc"):
            raise InputError("The inputs are a data frame. Pass its column of texts.")
        if is_raw(given):
            return self._texts(given) if isinstance(given[0], str) else self._images(given)
        if self.prefix:
            raise InputError(f"{self.name} is given tokens, so it can take no prefix. Give texts.")
        batch = dict(given) if isinstance(given, Mapping) else {self._input_name(given): given}
        if "input_ids" in batch and "attention_mask" in batch:
            padding = torch.as_tensor(batch["attention_mask"]) == 0
            order = padding.to(torch.uint8).argsort(dim=1, stable=True)
            for key, value in batch.items():
                if getattr(value, "shape", None) == padding.shape and "decoder" not in key:
                    batch[key] = torch.as_tensor(value).gather(1, order)
        if "pixel_mask" in batch and not batch["pixel_mask"].all():
            text = (
                f"The images given to {self.name} are padded, and their padding counts. Give them "
                "as pictures or files, or one to a batch."
            )
            self.notes.warn("padding", self.name, text)
        return batch

    def _input_name(self, tensor: Any) -> str:
        pictures = getattr(tensor, "ndim", 0) == 4 and "pixel_values" in self._parameters
        return "pixel_values" if pictures else str(self._core.main_input_name)

    def _texts(self, texts: Sequence[str]) -> dict[str, Any]:
        tokenised = self._tokenised(texts)
        lengths = np.array([len(each) for each in tokenised["input_ids"]])
        real = np.arange(max(1, lengths.max())) < lengths[:, None]

        def padded(rows: Any, padding: int) -> torch.Tensor:
            values = np.full(real.shape, padding)
            values[real] = np.concatenate(rows)
            return torch.tensor(values)

        padding = getattr(self._text_config, "pad_token_id", None) or 0
        usable = 0 <= padding < getattr(self._text_config, "vocab_size", _NO_LIMIT)
        batch = {"input_ids": padded(tokenised["input_ids"], padding if usable else 0)}
        types = tokenised.get("token_type_ids", ())
        if any(map(any, types)):  # XLNet marks its last token
            batch["token_type_ids"] = padded(types, 0)
        return batch | {"attention_mask": torch.tensor(real).long()}

    def _images(self, images: Sequence[Any]) -> dict[str, torch.Tensor]:
        batch = dict(self._processor(list(map(open_image, images)), return_tensors="pt"))
        self.one_at_a_time = "pixel_mask" in batch
        return batch

    def mask(self, batch: Any, component: str = "") -> np.ndarray | None:
        """A decoder that is given inputs of its own has its own padding."""
        decoded = component == LOGITS or "decoder" in component
        if not decoded or self.source.mask or field_of(batch, "decoder_input_ids") is None:
            return super().mask(batch)
        own = field_of(batch, "decoder_attention_mask")
        return None if own is None else to_numpy(own, "The mask").astype(bool)

    # Outputs

    @cached_property
    def vocabulary(self) -> int | None:  # type: ignore[override]
        with suppress(InputError):  # given batches of ids, a model needs no tokeniser
            return len(self.tokenizer) if self.predicts else None
        return None

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        if "Classification" in self._kind or "Detection" in self._kind:
            names = [str(name) for _, name in sorted(self._core.config.id2label.items())]
            return None if re.fullmatch(r"LABEL_\d+", names[0]) else names
        if not self.vocabulary:
            return None
        vocabulary = self.tokenizer.get_vocab().items()
        tokens = {number: name.replace("Ġ", "␣").replace("▁", "␣") for name, number in vocabulary}
        size = getattr(self._text_config, "vocab_size", self.vocabulary)
        return [tokens.get(number) or f"token {number}" for number in range(size)]

    @cached_property
    def predicts(self) -> str | None:  # type: ignore[override]
        if "Classification" in self._kind or "Detection" in self._kind:
            return None
        masked = "MaskedLM" in self._kind or self._kind.startswith(("XLNet", "XLMWith", "Flaubert"))
        if masked or self._core.config.is_encoder_decoder:
            return "its own token"
        return "the next token" if self._core.can_generate() else None

    @cached_property
    def output_fault(self) -> str:  # type: ignore[override]
        detects = "ObjectDetection" in self._kind or "Segmentation" in self._kind
        return f"{self.name} predicts a set of objects, in no fixed order" if detects else ""

    # Running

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
            return super().__call__(batch, components)
        given: list[np.ndarray] = []

        def keep(states: torch.Tensor) -> torch.Tensor:
            given.append(hooks.to_array(states, copy=True))
            return states[:, :1]

        with self._before_head(keep):
            found = super().__call__(batch, {*(components or ()), LOGITS})
        return found | {HEAD_INPUT: given[-1]}

    def head(self, states: np.ndarray, batch: Any) -> np.ndarray:
        """The whole model is run on one token, and its head is handed the states. So whatever the
        model does to its scores afterwards, such as capping them, is done."""
        token = changed(rows_of(batch, [0]), lambda column: column[:, :1])
        with self._before_head(lambda own: torch.as_tensor(states).to(own)[None]):
            return np.asarray(super().__call__(token, [LOGITS])[LOGITS][0])

    def _before_head(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        head = self._core.get_output_embeddings()
        return head.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))

    def _site(self, layer: str, batch: Any) -> Site | None:
        return self._sites(batch)[layer] if _names_states(layer) else super()._site(layer, batch)

    def totals(self, batch: Any) -> list[str]:
        return list(self._sites(batch))

    def _sites(self, batch: Any) -> Mapping[str, Site | None]:
        """A model returns its hidden states without saying where they came from, so one call is
        traced to find out."""
        if not self._traced:
            with hooks.evaluating(self.module):
                batch = self._on_device(batch)
                self._traced = sources_of(self._root, lambda: _states(self._forward(batch, False)))
        return self._traced

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        fields = self._forward(batch, with_logits)
        states = _states(fields)
        if self.source.layers is not None:
            chosen = select(states, list(filter(_names_states, self.source.layers)), self.name)
            states = {name: states[name] for name in chosen}
        if isinstance(fields.get(LOGITS), torch.Tensor) and fields[LOGITS].ndim <= 3:
            states[LOGITS] = fields[LOGITS]
        return states

    def _forward(self, batch: Any, with_logits: bool) -> Mapping[str, Any]:
        with _as_found(self._core):
            if self.source.forward:
                output = self.source.forward(
                    self.source.value if self._given else self.module, batch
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
        config, extras = self._core.config, {}
        if "input_ids" in options and getattr(config, "use_cache", False):
            extras["use_cache"] = False
        writes = config.is_encoder_decoder and "decoder_input_ids" in self._parameters
        if writes and "decoder_input_ids" not in options:
            return extras | self._decoder_inputs(options)
        return extras

    def _decoder_inputs(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The decoder is asked to write the input out again, one step behind."""
        if "input_ids" not in options:
            raise InputError(f"{self.name} needs decoder_input_ids. Put them in each batch.")
        config, ids = self._core.config, options["input_ids"]
        if config.model_type in ("mbart", "plbart"):
            return {}  # these start from a text's last token, its language, and do so themselves
        generation = getattr(self._core, "generation_config", None)
        starts = [getattr(each, "decoder_start_token_id", None) for each in (config, generation)]
        start = next((each for each in starts if each is not None), None)
        if start is None:
            start = getattr(config, "pad_token_id", None) or 0
            self.notes.said.append(f"its decoder started from token {start}, since it names none")
        shifted = ids.roll(1, dims=1)
        shifted[:, 0] = start
        return {"decoder_input_ids": shifted}


@contextmanager
def _as_found(model: Any) -> Iterator[None]:
    """To return hidden states, transformers adds hooks of its own, which cannot be pickled."""
    mark = "_output_capturing_hooks_installed"
    before = {each: (set(each._forward_hooks), mark in vars(each)) for each in model.modules()}
    # A decoder that classifies refuses any batch unless it has a padding token. No id is -1.
    lend = (
        "SequenceClassification" in type(model).__name__
        and getattr(model.config, "pad_token_id", 0) is None
    )
    try:
        if lend:
            model.config.pad_token_id = -1
        yield
    finally:
        if lend:
            model.config.pad_token_id = None
        for each, (own, marked) in before.items():
            for key in each._forward_hooks.keys() - own:
                del each._forward_hooks[key]
            if not marked:
                vars(each).pop(mark, None)


def _states(fields: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{number}": state
        for key, prefix in _STATES.items()
        for number, state in enumerate(fields.get(key) or ())
        if isinstance(state, torch.Tensor)
    }


def _names_states(pattern: str) -> bool:
    return pattern.startswith(("hidden", "decoder.hidden"))
