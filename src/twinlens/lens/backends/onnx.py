"""The backend for a model that was exported to ONNX, and is run by onnxruntime."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from twinlens.errors import InputError, first_line
from twinlens.lens.backends.base import (
    MASKED,
    NEXT,
    NO_LIMIT,
    Edit,
    ModelBatch,
    ModelInfo,
    TextFormat,
    refuse_edit,
)
from twinlens.lens.backends.batches import size_of
from twinlens.lens.backends.heads import declared_outputs
from twinlens.lens.backends.model_files import ModelFile
from twinlens.lens.components import EMBEDDING, LAST_STATE, LOGITS
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.source import Source
from twinlens.support.extras import require
from twinlens.support.memory import is_out_of_memory
from twinlens.support.patterns import select

_RENAMED = {
    **dict.fromkeys(["sentence_embedding", "image_embeds", "text_embeds"], EMBEDDING),
    "token_embeddings": LAST_STATE,
}
_LAST_HIDDEN = ("hidden.-1", "hidden.*")
"""Of the hidden states, an exported model gives only the last."""
_CACHE_SWITCH = "use_cache_branch"
"""Of Optimum's merged decoders. It is one value for the whole batch."""
_TYPES = {"float": "float32", "double": "float64"}


class OnnxBackend:
    def __init__(self, name: str, source: Source, file: ModelFile) -> None:
        self._name, self._source, self._file = name, source, file
        self._loaded: Any = None
        self._inputs = {each.name: each for each in self._session.get_inputs()}
        self._first = self._inputs.get("input_ids") or self._session.get_inputs()[0]
        names = [each.name for each in self._session.get_outputs()]
        self._outputs = {_RENAMED.get(n, n): n for n in names if not n.startswith("present")}
        if len(self._outputs) == 1 and not {EMBEDDING, LAST_STATE} & self._outputs.keys():
            self._outputs = {LOGITS: next(iter(self._outputs.values()))}  # as a module's is
        self.info = self._described()

    @property
    def _session(self) -> Any:
        if self._loaded is not None:
            return self._loaded
        runtime, path = require("onnxruntime", "onnx", self._name), self._file.path
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        # Its threads would go on spinning while the other subject runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._loaded = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its own errors share no class
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{path} is damaged, or is not ONNX. Export or download it again, with any "
                f"file of weights beside it. ({first_line(error)})"
            ) from None
        return self._loaded

    def release(self) -> None:
        self._loaded = None

    def _described(self) -> ModelInfo:
        """The graph does not say what its outputs mean, but a config beside it may."""
        config, text = self._file.config, None
        if "input_ids" in self._inputs:
            limit = self._fixed(1) or config.get("max_position_embeddings") or NO_LIMIT
            text = TextFormat(limit, fixed_length=self._fixed(1), tokenizer="optional")
        kind = "".join(config.get("architectures") or ())
        predicts = None
        if text and LOGITS in self._outputs:
            causal = kind.endswith(("CausalLM", "LMHeadModel"))
            predicts = NEXT if causal else MASKED if kind.endswith("MaskedLM") else None
        labels = len(config.get("id2label") or ())
        outputs, multi_label = declared_outputs(kind, config.get("problem_type"), labels)
        return ModelInfo(
            takes="keywords",
            main_input=self._first.name,
            text=text,
            reads_images=text is None or "pixel_values" in self._inputs,
            outputs=self._source.outputs or outputs,
            multi_label=multi_label,
            predicts=predicts,
            declares_head=bool(kind) or LOGITS not in self._outputs,
            weight_bytes=self._file.size,
            releasable=True,
            exported=True,
            how_to_call="Give it what it was exported for.",
        )

    def _fixed(self, axis: int) -> int | None:
        """The one size that it was exported for, if any."""
        size = self._first.shape[axis : axis + 1]
        return size[0] if size and isinstance(size[0], int) and size[0] > 0 else None

    def tokenizer(self) -> Any:
        return self._file.tokenizer(self._name)

    def image_processor(self) -> Any:
        raise InputError(f"{self._name} has no image processor. Give it batches of arrays.")

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        refuse_edit(self._name, edit)
        names = self._chosen() if record is None else list(record)
        feed = {name: self._input(name, batch.inputs) for name in self._inputs}
        count = size_of(batch.inputs)
        size, parts = self._fixed(0) or count, []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count
            some = {
                name: x[rows] if x.ndim and name != _CACHE_SWITCH else x for name, x in feed.items()
            }
            session = self._session
            try:
                parts.append(session.run([self._outputs[name] for name in names], some))
            except Exception as error:
                raise RuntimeError(first_line(error)) from None
        found = {
            name: (np.concatenate(own)[:count] if self._fixed(0) else own[0])
            for name, own in zip(names, zip(*parts, strict=True), strict=True)
        }
        scores = {n: x for n, x in found.items() if getattr(x, "dtype", np.dtype(int)).kind == "f"}
        return {n: x.astype(np.result_type(x, np.float32), copy=False) for n, x in scores.items()}

    def _chosen(self) -> list[str]:
        names = list(self._outputs)
        if self._source.layers is None:
            return names
        layers = [LAST_STATE if n in _LAST_HIDDEN else n for n in self._source.layers]
        chosen = select(names, [n for n in layers if n != LOGITS], self._name)
        return [name for name in names if name in (*chosen, LOGITS)]

    def _input(self, name: str, batch: Mapping[str, Any]) -> np.ndarray:
        """Those that a tokeniser does not give are made up as the original model makes them."""
        declared = self._inputs[name]
        kind = declared.type.removeprefix("tensor(").removesuffix(")")
        if name in batch or (len(batch) == len(self._inputs) == 1):
            x = to_numpy(batch.get(name, next(iter(batch.values()))), name)
        elif name.startswith("past_key_values"):
            sizes = [size if isinstance(size, int) else 0 for size in declared.shape[1:]]
            x = np.zeros([size_of(batch), *sizes])
        elif name == _CACHE_SWITCH:
            x = np.zeros([1] * len(declared.shape))
        elif name in ("attention_mask", "token_type_ids", "position_ids") and "input_ids" in batch:
            ones = np.ones(batch["input_ids"].shape, int)
            made = {"token_type_ids": 0 * ones, "position_ids": ones.cumsum(axis=1) - 1}
            x = made.get(name, ones)
        else:
            raise InputError(f"{self._name} needs {name!r}. Give batches that are dictionaries.")
        return x.astype(_TYPES.get(kind, kind))
