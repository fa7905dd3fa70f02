"""A record as a backend, which looks up what its model gave."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, Undefined, joined
from twinlens.lens.backends.base import (
    HEAD_INPUT,
    NEXT,
    Backend,
    Edit,
    Head,
    ModelBatch,
    ModelInfo,
    refuse_edit,
)
from twinlens.lens.backends.batches import field_of, first_part
from twinlens.lens.backends.padding import length_of, mask_of
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.consistency import Trial, Trials
from twinlens.lens.inputs.examples import Streamed
from twinlens.lens.inputs.text import Tokens
from twinlens.lens.io.binary_readers import mapped_safetensors
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.records import folder
from twinlens.lens.records.stored_info import restored_info
from twinlens.lens.records.stored_inputs import restored_examples, restored_tokens
from twinlens.lens.source import Shared, Source
from twinlens.lens.stats.devices import to_host
from twinlens.support.extras import require, require_llama_cpp, require_torch
from twinlens.support.patterns import select
from twinlens.support.saving import read_between_saves

_COMMAND_OPTIONS = ("prefix", "dtype", "device", "cache_type")
_FIXED_OPTIONS = ("forward", "mask", "tokenizer", "outputs", *_COMMAND_OPTIONS)


class RecordBackend:
    def __init__(self, name: str, path: Path, layers: Sequence[str] | None) -> None:
        """Its files are mapped at once, so a later save into the folder does not disturb it."""
        self._name, self._path = name, path
        files = folder.verified_files(path)
        self.description = json.loads((path / folder.DESCRIPTION).read_bytes())
        self._inputs = mapped_safetensors(path / folder.INPUTS)
        self.examples = restored_examples(self.description["inputs"], self._inputs, path)
        self._stored: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for number in range(self.description["shards"]):
            self._add(mapped_safetensors(path / folder.shard_name(number)))
        self._head = self._read_head()
        saved = {Path(file).parts[0] for file in files}
        self._tokenizer = self._read_tokenizer(files) if folder.TOKENIZER in saved else None
        self._processor = (
            self._saved(folder.PROCESSOR).image_processor() if folder.PROCESSOR in saved else None
        )
        self.info = _with_layers(restored_info(self.description["info"]), layers, name)

    def _add(self, shard: Mapping[str, np.ndarray]) -> None:
        for key, examples in shard.items():
            kind, _, name = key.partition("/")
            if kind == "examples":
                parts = np.split(np.asarray(shard[f"values/{name}"]), examples[:, 1].cumsum()[:-1])
                self._stored[name].update(zip(examples[:, 0].tolist(), parts, strict=True))

    def _read_head(self) -> Head | None:
        if not self.description["head"]:
            return None
        if "ggml_type" in self.description["head"]:
            require_llama_cpp(self._path)
            from twinlens.lens.backends.llama.head import GgufHead

            return GgufHead.load(self._path / folder.HEAD, self.description["head"])
        require_torch(self._path)
        from twinlens.lens.backends.pytorch.head import OutputLayer

        return OutputLayer.load(self._path / folder.HEAD, self.description["head"])

    def _read_tokenizer(self, files: Collection[str]) -> Any:
        if not (of_gguf := [self._path / name for name in files if name.endswith(".gguf")]):
            return self._saved(folder.TOKENIZER).tokenizer()
        require_llama_cpp(self._path)
        from twinlens.lens.backends.llama.header import Header
        from twinlens.lens.backends.llama.tokenizer import GgufTokenizer

        return GgufTokenizer(Header.of(of_gguf))

    def _saved(self, part: str) -> Any:
        require("transformers", "torch", self._path)
        from twinlens.lens.backends.pytorch.hub import Checkpoint

        return Checkpoint(str(self._path / part), self._name)

    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise InputError(f"The record {self._path} has no tokeniser.")
        return self._tokenizer

    def image_processor(self) -> Any:
        if self._processor is None:
            raise InputError(f"The record {self._path} has no image processor.")
        return self._processor

    def tokens(self) -> Mapping[str, Tokens]:
        if "token counts" not in self._inputs:
            return {}
        examples = self.examples
        parts = examples.peek() if isinstance(examples, Streamed) else examples.parts()
        texts = [text for part in parts for text in first_part(part.content)]
        return dict(zip(texts, restored_tokens(self._inputs), strict=True))

    def trials(self) -> Trials:
        return {kind: Trial(**x) for kind, x in self.description.get("trials", {}).items()}

    def has_inputs_of(self, other: "RecordBackend") -> bool:
        return self.description["inputs"] == other.description["inputs"] and all(
            np.array_equal(x, other._inputs[name])
            for name, x in self._inputs.items()
            if name.startswith("input ")
        )

    def head(self, batch: ModelBatch) -> Head | None:
        return self._head

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        refuse_edit(self._name, edit)
        names = self.info.components if record is None else record
        for tokens in {
            folder.OUTPUT_TOKENS if x in (LOGITS, HEAD_INPUT) else folder.TOKENS for x in names
        }:
            self._require_same_tokens(batch, tokens)
        return {name: self._activations(name, batch) for name in names}

    def _require_same_tokens(self, batch: ModelBatch, kind: str) -> None:
        """A causal model gives the same for the start of a text, so that may be cut."""
        if kind not in self._stored:
            return
        given = to_numpy(field_of(batch.inputs, "input_ids"), "input_ids")
        mask = mask_of(batch.inputs, None)
        for place, example in enumerate(batch.examples.tolist()):
            ran = self._stored[kind][example][:, 0]
            length = len(ran) if mask is None else len(np.trim_zeros(mask[place], "b"))
            ran = ran[:length] if self.info.predicts == NEXT else ran
            if not np.array_equal(given[place, :length], ran):
                raise Undefined(
                    f"the record holds input {example} only for other tokens, as when a text is "
                    "cut or masked otherwise; use the model itself in its place"
                )

    def _activations(self, name: str, batch: ModelBatch) -> np.ndarray:
        """Examples that are beyond the sample of layers get zeros, which no row is taken from."""
        if name == LOGITS and self._head:
            states = self._activations(HEAD_INPUT, batch)
            return to_host(self._head(np.concatenate(states))).reshape(*states.shape[:2], -1)
        component = self.info.components[LOGITS if name == HEAD_INPUT else name]
        stored = self._stored[name]
        found = [stored.get(example) for example in batch.examples.tolist()]
        positions = max((len(x) for x in found if x is not None), default=1)
        if component.per_token:
            own = LOGITS if name == HEAD_INPUT else name
            positions = self._positions(batch, own) or positions
        sample = next(iter(stored.values()))
        x = np.zeros((len(found), positions, sample.shape[1]), sample.dtype)
        for place, values in enumerate(found):
            if values is not None:
                x[place, : len(values)] = values[:positions]
        if len(component.positions) > 1:  # a feature map, with its positions in one column
            return x.swapaxes(1, 2)[..., None]
        return x if component.positions else x[:, 0]

    def _positions(self, batch: ModelBatch, name: str) -> int | None:
        length = length_of(batch.inputs, self.description["options"]["mask"], name)
        virtual = self.info.text.virtual_tokens if self.info.text else 0
        return length and length + virtual


def _with_layers(info: ModelInfo, layers: Sequence[str] | None, name: str) -> ModelInfo:
    if layers is None:
        return info
    kept = {*select(info.components, layers, name), LOGITS, *info.on_request}
    return replace(info, components={x: own for x, own in info.components.items() if x in kept})


def with_records(
    sources: Mapping[str, Source], sets: Mapping[str, Shared]
) -> tuple[dict[str, Source], dict[str, Shared], dict[str, Backend]]:
    """The sources and the inputs as any records among them settle those, and the records opened."""
    paths = {n: Path(x.value).expanduser() for n, x in sources.items() if folder.is_record(x.value)}
    if not paths:
        return dict(sources), dict(sets), {}
    shared = sets.get("")
    if (
        shared is None
        or shared.inputs is not None
        or shared.generate
        or shared.fit_inputs is not None
    ):
        raise InputError(
            f"{next(iter(paths))} is a record, which brings its own inputs. Leave out inputs, "
            "input_sets, fit_inputs and generate."
        )
    records, settled = {}, dict(sources)
    for name, path in paths.items():
        source = sources[name]
        records[name] = read_between_saves(path, partial(RecordBackend, name, path, source.layers))
        options = records[name].description["options"]
        for option in _FIXED_OPTIONS:
            if getattr(source, option) not in (None, options.get(option)):
                raise InputError(
                    f"{name} is a record, so its {option} is settled. Give that only for the other "
                    f"model, as in --{option.replace('_', '-')} candidate=VALUE."
                    if option in _COMMAND_OPTIONS
                    else f"{name} is a record, so its {option} is settled. Leave that out."
                )
        settled[name] = replace(source, **options | {"pool": source.pool or options["pool"]})
    first, *others = records.values()
    if not all(first.has_inputs_of(other) for other in others):
        raise InputError(f"{joined(records)} were recorded on different inputs. Use the same ones.")
    stored = first.description
    columns: dict[str, Any] = {
        name: np.array(stored[name])
        for name in ("labels", "groups")
        if stored[name] is not None and getattr(shared, name) is None
    }
    seed = stored["seed"]  # which chose the masked tokens, and a random model's draws
    shared = replace(shared, inputs=first.examples, seed=seed, **columns)
    return settled, {"": shared}, dict(records)
