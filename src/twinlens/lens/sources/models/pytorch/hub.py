"""Loading a Hugging Face model and its processors from the hub or a folder, but never its code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from twinlens.errors import InputError, first_line
from twinlens.lens.notes import Notes
from twinlens.support.extras import require


class Place:
    def __init__(self, spec: str, subject: str) -> None:
        self.name, self._subject = spec, subject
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
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # the hub, the network and each format have their own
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
    def _base(self) -> "Place | None":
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
            return Place(settings["base_model_name_or_path"], self._subject)

    def model(self, notes: Notes) -> Any:
        """In float32, on a GPU if there is one."""
        if self._base:
            peft = require("peft", "peft", self.name)
            base = self._base.model(notes)
            notes.said.append(f"an adapter on {self._base.name}")
            with self._loading("adapter"), torch.inference_mode(False):
                return peft.PeftModel.from_pretrained(
                    base, self.name, revision=self._options.get("revision")
                )
        with self._loading("model"), torch.inference_mode(False):
            config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
            named = getattr(transformers, str((config.architectures or [""])[0]), None)
            own = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
            kind: Any = named if own else transformers.AutoModel
            # None is the library's own choice of attention, in place of any that the config names,
            # which could be a kernel to be downloaded. Its fused attention cannot cap the scores.
            capped = getattr(config, "attn_logit_softcapping", None)
            model, report = kind.from_pretrained(
                self.name,
                dtype=torch.float32,
                attn_implementation="eager" if capped else None,
                output_loading_info=True,
                **self._options,
            )
            model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        if missing := sorted(report["missing_keys"]):
            text = (
                f"{self._subject} lacks {len(missing)} of its weights, such as {missing[0]}, so "
                "they are random, and scores that rest on them mean nothing. Check its checkpoint."
            )
            notes.warn("random weights", self._subject, text)
        return model

    def has(self, file: str) -> bool:
        with self._loading("model"):
            utils: Any = transformers.utils
            revision = self._options.get("revision")
            found = utils.cached_file(
                self.name, file, revision=revision, _raise_exceptions_for_missing_entries=False
            )
            return found is not None

    def sentence_transformer(self) -> Any:
        from sentence_transformers import SentenceTransformer

        settings = {"dtype": torch.float32, "attn_implementation": "eager"}
        with self._loading("model"), torch.inference_mode(False):
            return SentenceTransformer(self.name, model_kwargs=settings, **self._options)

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
