"""A model that was exported to ONNX, and is run by onnxruntime."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import InputError, first_line, listing
from twinlens.lens.sources.models import tokenising
from twinlens.lens.sources.models.batches import inputs_of, is_raw, is_texts, size_of, targets_of
from twinlens.lens.sources.models.model import MASKED, NEXT
from twinlens.lens.sources.models.model_files import ModelFile
from twinlens.lens.sources.models.text_model import NO_LIMIT, TextModel
from twinlens.lens.sources.numbers import to_numpy
from twinlens.lens.sources.source import Source
from twinlens.lens.subjects import EMBEDDING, LAST_STATE, LOGITS
from twinlens.support.extras import require
from twinlens.support.patterns import select

_RENAMED = {"sentence_embedding": EMBEDDING, "token_embeddings": LAST_STATE}
_LAST_HIDDEN = ("hidden.-1", "hidden.*")
"""Of the hidden states, an exported model gives only the last."""
_TYPES = {"float": "float32", "double": "float64"}


class OnnxModel(TextModel):
    how_to_call = "Give it what it was exported for."

    def __init__(self, name: str, source: Source, file: ModelFile) -> None:
        super().__init__(name, source)
        runtime, self._file = require("onnxruntime", "onnx", name), file
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        # Its threads would go on spinning while the other subject runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = runtime.InferenceSession(file.path, options, ["CPUExecutionProvider"])
        except InputError:
            raise
        except Exception as error:  # its own errors share no class
            raise InputError(
                f"{file.path} is damaged, or is not ONNX. Export or download it again, with any "
                f"file of weights beside it. ({first_line(error)})"
            ) from None
        self._inputs = {each.name: each for each in self._session.get_inputs()}
        self._first = self._inputs.get("input_ids") or self._session.get_inputs()[0]
        names = [each.name for each in self._session.get_outputs()]
        self._outputs = {_RENAMED.get(n, n): n for n in names if not n.startswith("present")}
        if len(self._outputs) == 1 and not {EMBEDDING, LAST_STATE} & self._outputs.keys():
            self._outputs = {LOGITS: next(iter(self._outputs.values()))}  # as a module's is
        self.reads_text = "input_ids" in self._inputs
        self.keeps_padding = self.reads_text and self._fixed(1) is not None
        self.weight_bytes = file.path.stat().st_size

    def _fixed(self, axis: int) -> int | None:
        """The one size that it was exported for, if any."""
        size = self._first.shape[axis : axis + 1]
        return size[0] if size and isinstance(size[0], int) and size[0] > 0 else None

    @cached_property
    def own_tokenizer(self) -> Any:
        if self.source.tokenizer is not None:
            return self.source.tokenizer
        return self._file.tokenizer(self.name)

    @cached_property
    def tokenizer(self) -> Any:
        with suppress(InputError):
            return self.own_tokenizer
        return self._borrowed_tokenizer()

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        positions = self._fixed(1) or self._file.config.get("max_position_embeddings") or NO_LIMIT
        return int(min(self.tokenizer.model_max_length, positions))

    @cached_property
    def predicts(self) -> str | None:  # type: ignore[override]
        if LOGITS not in self._outputs or not self.reads_text:
            return None
        if kind := "".join(self._file.config.get("architectures") or ()):
            causal = kind.endswith(("CausalLM", "LMHeadModel"))
            return NEXT if causal else MASKED if kind.endswith("MaskedLM") else None
        originals = (other for other in self.others if not isinstance(other, OnnxModel))
        return next((other.predicts for other in originals), None)

    def encode(self, content: Any) -> Any:
        given, targets = inputs_of(content), targets_of(content)
        if is_texts(given):
            if not self.reads_text:
                raise InputError(f"{self.name} takes {listing(self._inputs)}, and not text.")
            padding = self.tokenizer.pad_token_id or 0
            return tokenising.padded(self._tokenised(given), padding, self._fixed(1) or 1)
        if is_raw(given):
            for other in self.others:
                if isinstance(other, TextModel) and not isinstance(other, OnnxModel):
                    return other.encode(given)
            raise InputError(f"{self.name} has no image processor. Give it batches of arrays.")
        batch = dict(given) if isinstance(given, Mapping) else {self._first.name: given}
        return self._with_labels(batch, targets) if getattr(targets, "ndim", 0) == 2 else batch

    def __call__(
        self, batch: Any, components: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        names = list(self._outputs if components is None else components)
        if components is None and self.source.layers is not None:
            layers = [LAST_STATE if n in _LAST_HIDDEN else n for n in self.source.layers]
            chosen = select(names, [n for n in layers if n != LOGITS], self.name)
            names = [name for name in names if name in (*chosen, LOGITS)]
        feed, count = {name: self._input(name, batch) for name in self._inputs}, size_of(batch)
        size, parts = self._fixed(0) or count, []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count
            some = {name: x[rows] if x.ndim else x for name, x in feed.items()}
            try:
                parts.append(self._session.run([self._outputs[name] for name in names], some))
            except Exception as error:
                raise RuntimeError(first_line(error)) from None
        found = {
            name: (np.concatenate(own)[:count] if self._fixed(0) else own[0])
            for name, own in zip(names, zip(*parts, strict=True), strict=True)
        }
        scores = {n: x for n, x in found.items() if getattr(x, "dtype", np.dtype(int)).kind == "f"}
        return {n: x.astype(np.result_type(x, np.float32), copy=False) for n, x in scores.items()}

    def _input(self, name: str, batch: Mapping[str, Any]) -> np.ndarray:
        """Those that a tokeniser does not give are made up as the original model makes them."""
        declared = self._inputs[name]
        kind = declared.type.removeprefix("tensor(").removesuffix(")")
        if name in batch or (len(batch) == len(self._inputs) == 1):
            x = to_numpy(batch.get(name, next(iter(batch.values()))), name)
        elif name.startswith("past_key_values"):
            sizes = [size if isinstance(size, int) else 0 for size in declared.shape[1:]]
            x = np.zeros([size_of(batch), *sizes])
        elif name == "use_cache_branch":
            x = np.zeros(size_of(batch))
        elif name in ("attention_mask", "token_type_ids", "position_ids") and "input_ids" in batch:
            ones = np.ones(batch["input_ids"].shape, int)
            made = {"token_type_ids": 0 * ones, "position_ids": ones.cumsum(axis=1) - 1}
            x = made.get(name, ones)
        else:
            raise InputError(f"{self.name} needs {name!r}. Give batches that are dictionaries.")
        return x.astype(_TYPES.get(kind, kind))
