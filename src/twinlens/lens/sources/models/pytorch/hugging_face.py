"""A Hugging Face model, from the hub, a folder or memory. Its remote code is never run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from twinlens.errors import InputError, first_line
from twinlens.lens.sources.models.batches import inputs_of, is_raw
from twinlens.lens.sources.models.examples import open_image
from twinlens.lens.sources.models.pytorch import hooks
from twinlens.lens.sources.models.pytorch.hooks import Site, sources_of
from twinlens.lens.sources.models.pytorch.module import TorchModel
from twinlens.lens.sources.patterns import select
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import LOGITS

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
        self._loaded = source.value if self._given else None
        self._place = source.value.name_or_path if self._given else source.value.removeprefix("hf:")
        self.reads_text = not source.forward
        self._traced: Mapping[str, Site | None] = {}
        self._options: dict[str, Any] = {"trust_remote_code": False}
        if "@" in self._place and not Path(self._place).expanduser().is_dir():
            self._place, _, self._options["revision"] = self._place.rpartition("@")
        if self._place.startswith("~"):
            self._place = str(Path(self._place).expanduser())

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        logging: Any = transformers.logging
        level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the hub, the network and each format have their own
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self._place} needs code of its own, which twinlens never runs. If you trust "
                    "it, load it yourself and pass the module."
                ) from None
            raise InputError(
                f"Cannot load the {what} of {self._place or self.name!r}. Check its name, its "
                f"revision and your connection. ({first_line(error)})"
            ) from None
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()

    @cached_property
    def config(self) -> Any:
        if self._given:
            return self.source.value.config
        with self._loading("model"):
            return transformers.AutoConfig.from_pretrained(self._place, **self._options)

    @property
    def module(self) -> Any:
        if self._loaded is None:
            named = getattr(transformers, str((self.config.architectures or [""])[0]), None)
            own = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
            kind: Any = named if own else transformers.AutoModel
            with self._loading("model"):
                # Attention is named here because a config can name a kernel to be downloaded.
                model, report = kind.from_pretrained(
                    self._place,
                    dtype=torch.float32,
                    attn_implementation="eager",
                    output_loading_info=True,
                    **self._options,
                )
            if missing := sorted(report["missing_keys"]):
                self.warnings = [
                    f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}, so "
                    "they are random. Scores that depend on them mean nothing."
                ]
            self._loaded = model.to("cuda" if torch.cuda.is_available() else "cpu")
        return self._loaded

    def release(self) -> None:
        if not self._given:
            self._loaded = None

    # Text and images

    @cached_property
    def tokenizer(self) -> Any:
        if self.source.tokenizer is not None:
            return self.source.tokenizer
        if self.module.main_input_name != "input_ids":
            raise InputError(f"{self.name} does not read text. Give it a folder of images.")
        if not self._place:
            raise InputError(f"{self.name} has no tokeniser. Pass tokenizer= to twinlens.subject.")
        with self._loading("tokeniser"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._place, **self._options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(
                f"{self._place} has no tokeniser. Save one beside it, or pass tokenizer=."
            )
        return tokenizer

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        positions = getattr(self.config, "max_position_embeddings", None) or _NO_LIMIT
        table = getattr(
            getattr(self.module.base_model, "embeddings", None), "position_embeddings", None
        )
        if (reserved := getattr(table, "padding_idx", None)) is not None:
            positions -= reserved + 1  # RoBERTa counts positions from just after its padding
        return int(min(self.tokenizer.model_max_length, positions, _NO_LIMIT))

    def tokens(self, texts: Sequence[str], *, cut: bool = True) -> list[list[int]]:
        limit = {"truncation": True, "max_length": self.max_tokens} if cut else {"verbose": False}
        return list(self.tokenizer(list(texts), **limit)["input_ids"])

    @cached_property
    def _processor(self) -> Any:
        if self.module.main_input_name != "pixel_values":
            raise InputError(f"{self.name} does not read images. Give it a file of text.")
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        with self._loading("image processor"):
            loader: Any = AutoImageProcessor
            return loader.from_pretrained(self._place, **self._options)

    def encode(self, content: Any) -> Any:
        """Padding always goes on the right, where it shifts no position and needs no token."""
        if self.source.forward:
            return content
        given = inputs_of(content)
        if is_raw(given) and isinstance(given[0], str):
            tokens = self.tokens(given)
            real = np.arange(max(map(len, tokens))) < np.array([[len(each)] for each in tokens])
            ids = np.full(real.shape, getattr(self.config, "pad_token_id", None) or 0)
            ids[real] = np.concatenate(tokens)
            return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(real).long()}
        if is_raw(given):
            return dict(self._processor(list(map(open_image, given)), return_tensors="pt"))
        batch = dict(given) if isinstance(given, Mapping) else {self.module.main_input_name: given}
        if "input_ids" in batch and "attention_mask" in batch:
            padding = torch.as_tensor(batch["attention_mask"]) == 0
            order = padding.to(torch.uint8).argsort(dim=1, stable=True)
            for key, value in batch.items():
                if getattr(value, "shape", None) == padding.shape and "decoder" not in key:
                    batch[key] = torch.as_tensor(value).gather(1, order)
        return batch

    @cached_property
    def classes(self) -> Sequence[str] | None:  # type: ignore[override]
        if "Classification" in type(self.module).__name__:
            names = [str(name) for _, name in sorted(self.config.id2label.items())]
            return None if re.fullmatch(r"LABEL_\d+", names[0]) else names
        try:
            names = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        except InputError:  # given batches of ids, a model needs no tokeniser
            return None
        spare = [
            f"token {number}" for number in range(len(names), getattr(self.config, "vocab_size", 0))
        ]
        return [str(name).replace("Ġ", "␣").replace("▁", "␣") for name in names] + spare

    @cached_property
    def predicts(self) -> str | None:  # type: ignore[override]
        masked = "MaskedLM" in type(self.module).__name__ or self.config.is_encoder_decoder
        return (
            "its own token" if masked else "the next token" if self.module.can_generate() else None
        )

    @cached_property
    def takes_padding(self) -> bool:  # type: ignore[override]
        """A decoder that classifies finds each text's end by its padding token, if it has one."""
        classifies = "SequenceClassification" in type(self.module).__name__
        return not classifies or getattr(self.config, "pad_token_id", None) is not None

    # Running

    @cached_property
    def layers(self) -> list[str]:
        """The modules asked for. Hidden states come from the model's own outputs."""
        others = [
            pattern
            for pattern in self.source.layers or ()
            if not _names_states(pattern) and pattern != LOGITS
        ]
        return select(self._layer_names(), others, self.name)

    def laid_out(self, name: str, x: np.ndarray) -> np.ndarray:
        return x if name == LOGITS or _names_states(name) else super().laid_out(name, x)

    def _site(self, layer: str, batch: Any) -> Site | None:
        return self._sites(batch)[layer] if _names_states(layer) else super()._site(layer, batch)

    def totals(self, batch: Any) -> list[str]:
        return list(self._sites(batch))

    def _sites(self, batch: Any) -> Mapping[str, Site | None]:
        """A model returns its hidden states without saying where they came from, so one call is
        traced to find out."""
        if not self._traced:

            def run() -> dict[str, torch.Tensor]:
                return self._states(self._forward(self._on_device(batch), False))

            with hooks.evaluating(self.module), torch.no_grad():
                self._traced = sources_of(self.module, run)
        return self._traced

    def _call(self, batch: Any, with_logits: bool) -> dict[str, torch.Tensor]:
        fields = self._forward(batch, with_logits)
        states = self._states(fields)
        if self.source.layers is not None:
            chosen = select(states, list(filter(_names_states, self.source.layers)), self.name)
            states = {name: states[name] for name in chosen}
        if isinstance(fields.get(LOGITS), torch.Tensor) and fields[LOGITS].ndim <= 3:
            states[LOGITS] = fields[LOGITS]
        return states

    def _forward(self, batch: Any, with_logits: bool) -> Mapping[str, Any]:
        if self.source.forward:
            output = self.source.forward(self.module, batch)
        else:
            options = self._keywords(batch) | {"output_hidden_states": True, "return_dict": True}
            if "input_ids" in options and hasattr(self.config, "use_cache"):
                options["use_cache"] = False
            if self.config.is_encoder_decoder and "decoder_input_ids" not in options:
                options["decoder_input_ids"] = self._decoder_inputs(options)
            output = (self.module if with_logits or self.layers else self.module.base_model)(
                **options
            )
        return output if isinstance(output, Mapping) else {LOGITS: output}

    @staticmethod
    def _states(fields: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{number}": state
            for key, prefix in _STATES.items()
            for number, state in enumerate(fields.get(key) or ())
        }

    def _decoder_inputs(self, options: Mapping[str, Any]) -> torch.Tensor:
        """The decoder is asked to write the input out again, one step behind."""
        if "input_ids" not in options:
            raise InputError(f"{self.name} needs decoder_input_ids. Put them in each batch.")
        shifted: torch.Tensor = options["input_ids"].roll(1, dims=1)
        shifted[:, 0] = getattr(self.config, "decoder_start_token_id", None) or 0
        return shifted


def _names_states(pattern: str) -> bool:
    return pattern.startswith(("hidden", "decoder.hidden"))
