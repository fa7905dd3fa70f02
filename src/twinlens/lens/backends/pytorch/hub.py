"""Loading a Hugging Face model and its processors from the hub or a folder, but never its code."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from twinlens.errors import InputError, first_line
from twinlens.lens.backends.pytorch.mapped import MappedWeights, least_bytes, mapped_state
from twinlens.lens.backends.pytorch.precision import decompressed, default_device, placement
from twinlens.lens.backends.random_state import own_draws
from twinlens.lens.components import LOGITS
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.support.extras import require
from twinlens.support.memory import is_out_of_memory, require_room_for_weights

_ADAPTED = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""The class that peft puts an adapter into, by its task."""
_WRITE_TO_THEIR_WEIGHTS = ("rwkv",)


class Loaded(NamedTuple):
    module: Any
    weights: MappedWeights | None
    """If they stay in their file."""


class Checkpoint:
    """Where a model is saved."""

    def __init__(
        self,
        spec: str,
        subject: str,
        kind: str | None = None,
        *,
        source: Source | None = None,
        memory: int | None = None,
    ) -> None:
        """`kind` is a class of transformers, in place of the one that the config names. The
        `source` may give a dtype and a device."""
        self.name, self._subject, self._source = spec, subject, source
        self._memory, self._kind = memory, kind
        self.missing: list[str] = []
        """The weights that the checkpoint lacks. They hold NaN, to show what rests on them."""
        self._options: dict[str, Any] = {"trust_remote_code": False}
        if "@" in spec and not Path(spec).expanduser().is_dir():
            self.name, _, self._options["revision"] = spec.rpartition("@")
        if self.name.startswith("~"):
            self.name = str(Path(self.name).expanduser())

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        logging: Any = transformers.logging
        level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with own_draws():
                yield
        except Exception as error:  # the hub, the network and each format have their own
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} needs code of its own, which twinlens never runs. If you trust "
                    "it, load it yourself and pass the module."
                ) from None
            raise InputError(
                f"Cannot load the {what} of {self.name or self._subject!r}. Check its name, its "
                f"revision and your connection. ({first_line(error)})"
            ) from None
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()

    @cached_property
    def _base(self) -> "Checkpoint | None":
        """For a PEFT adapter, where the model is that it goes into."""
        with self._loading("model"):
            utils: Any = transformers.utils
            path = utils.find_adapter_config_file(self.name, revision=self._options.get("revision"))
            if path is None:
                return None
            settings = json.loads(Path(path).read_bytes())
            if settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
                raise InputError(
                    f"{self.name} is an adapter with a head of its own. Load it with peft, and "
                    "pass the module."
                )
            own = (settings.get("auto_mapping") or {}).get("base_model_class")
            spec = filter(None, [settings["base_model_name_or_path"], settings.get("revision")])
            kind = _ADAPTED.get(settings.get("task_type"), own)
            return Checkpoint(
                "@".join(spec), self._subject, kind, source=self._source, memory=self._memory
            )

    def load(self, notes: Notes, *, mapped: bool = True) -> Loaded:
        """By default it computes in float32, and on a GPU if there is one."""
        dtype, device = placement(self._source)
        device = device or default_device()
        if self._base:
            return Loaded(self._adapted(self._base, notes), None)
        with self._loading("model"), torch.inference_mode(False):
            config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
            kind = self._class_for(config)
            # None is the library's own choice of attention, in place of any that the config names,
            # which could be a kernel to be downloaded. Its fused attention cannot cap the scores.
            capped = getattr(config, "attn_logit_softcapping", None)
            options = {
                "dtype": dtype or torch.float32,
                "attn_implementation": "eager" if capped else None,
                "output_loading_info": True,
            }
            weights = None
            if mapped and dtype is None and (files := self._safetensors(config)):
                state = mapped_state(files)
                require_room_for_weights(self._subject, least_bytes(state), self._memory)
                model, report = self._with_state(kind, config, state, options)
                weights = MappedWeights(model, device, self._memory)
            else:
                model, report = self._whole(kind, config, options, device)
        self.missing = sorted(report["missing_keys"])
        self._fill_missing_with_nan(model)
        return Loaded(decompressed(model, copy=False), weights)

    def _class_for(self, config: Any) -> Any:
        named = getattr(transformers, str(self._kind or (config.architectures or [""])[0]), None)
        own = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        return named if own or self._kind in _ADAPTED.values() else transformers.AutoModel

    def _safetensors(self, config: Any) -> list[Path]:
        """The files of its weights, if they can be used where they lie."""
        if getattr(config, "quantization_config", None):
            return []
        if config.model_type in _WRITE_TO_THEIR_WEIGHTS or hasattr(config, "transformers_weights"):
            return []
        if single := self._file("model.safetensors"):
            return [single]
        index = self._json("model.safetensors.index.json") or {"weight_map": {}}
        shards = [self._file(name) for name in sorted(set(index["weight_map"].values()))]
        return [shard for shard in shards if shard] if all(shards) else []

    def _with_state(self, kind: Any, config: Any, state: Any, options: Any) -> Any:
        if not issubclass(kind, transformers.PreTrainedModel):  # one of the Auto classes
            with torch.device("meta"):
                kind = type(kind.from_config(config, attn_implementation="eager"))
        model, report = kind.from_pretrained(None, config=config, state_dict=state, **options)
        if model.can_generate() and (saved := self._json("generation_config.json")):
            model.generation_config = transformers.GenerationConfig.from_dict(saved)
        return model, report

    def _whole(self, kind: Any, config: Any, options: dict[str, Any], device: torch.device) -> Any:
        if self._memory and device.type == "cpu" and not hasattr(config, "quantization_config"):
            with torch.device("meta"):
                make = getattr(kind, "from_config", None) or kind._from_config
                count = make(deepcopy(config), attn_implementation="eager").num_parameters()
            require_room_for_weights(self._subject, count * options["dtype"].itemsize, self._memory)
        model, report = kind.from_pretrained(self.name, **options, **self._options)
        return model.to(device), report

    def _fill_missing_with_nan(self, model: Any) -> None:
        for name, weight in model.state_dict().items() if self.missing else ():
            if name in self.missing and weight.is_floating_point():
                weight.fill_(torch.nan)

    def lack_in(self, found: Mapping[str, np.ndarray]) -> str:
        """Why the outputs mean nothing, if they rest on missing weights. A layer is refused."""
        affected = [name for name, x in found.items() if self.missing and np.isnan(x).any()]
        if not affected:
            return ""
        lack = (
            f"{self._subject} lacks {len(self.missing)} of its weights, such as {self.missing[0]}, "
            f"and {affected[0]} rests on them"
        )
        if affected != [LOGITS]:
            raise InputError(f"{lack}. Check its checkpoint, or choose other layers.")
        return lack

    def _adapted(self, base: "Checkpoint", notes: Notes) -> Any:
        peft, revision = require("peft", "peft", self.name), self._options.get("revision")
        model = base.load(notes, mapped=False).module
        self.missing = base.missing
        notes.said.append(f"an adapter on {base.name}")
        with self._loading("adapter"), torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, self.name, revision=revision)
            # Only this way of loading says what it did not find.
            report = model.load_adapter(self.name, model.active_adapter, revision=revision)
        if missing := report.missing_keys:
            raise InputError(
                f"The adapter {self.name} lacks {len(missing)} of the weights that it needs in "
                f"{base.name}, such as {missing[0]}. Load it with peft into the model that it was "
                "trained in, and pass the module."
            )
        return model

    def _file(self, name: str) -> Path | None:
        with self._loading("model"):
            utils: Any = transformers.utils
            found = utils.cached_file(
                self.name,
                name,
                revision=self._options.get("revision"),
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
            return Path(found) if found else None

    def _json(self, name: str) -> Any:
        with self._loading("model"):
            path = self._file(name)
            return path and json.loads(path.read_bytes())

    def embeds_sentences(self) -> bool:
        """Rerankers and sparse encoders are saved in the same way, but name their kind."""
        if not self._json("modules.json"):
            return False
        settings = self._json("config_sentence_transformers.json") or {}
        return settings.get("model_type") in (None, "SentenceTransformer")

    def sentence_transformer(self) -> Any:
        from sentence_transformers import SentenceTransformer

        dtype, device = placement(self._source)
        settings = {"dtype": dtype or torch.float32, "attn_implementation": "eager"}
        with self._loading("model"), torch.inference_mode(False):
            whole = SentenceTransformer(
                self.name, device=device and str(device), model_kwargs=settings, **self._options
            )
        # It does not say which weights it found, so its Transformer is mapped once more to see.
        bare = Checkpoint(self.name, self._subject, type(whole.transformers_model).__name__)
        bare._options = self._options
        with suppress(InputError):
            bare.load(Notes())
        self.missing = bare.missing
        self._fill_missing_with_nan(whole.transformers_model)
        return whole

    def tokenizer(self) -> Any:
        if not self.name:
            raise InputError(
                f"{self._subject} has no tokeniser. Pass tokenizer= to twinlens.subject."
            )
        with suppress(InputError) if self._base else nullcontext():
            with self._loading("tokeniser"):
                tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._options)
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise InputError(
                    f"{self.name} has no tokeniser. Save one beside it, or pass tokenizer=."
                )
            return tokenizer
        assert self._base is not None
        return self._base.tokenizer()

    def image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        place = self._base or self
        with self._loading("image processor"):
            loader: Any = AutoImageProcessor
            return loader.from_pretrained(place.name, **place._options)

    def audio_processor(self) -> Any:
        place = self._base or self
        with self._loading("feature extractor"):
            return transformers.AutoFeatureExtractor.from_pretrained(place.name, **place._options)
