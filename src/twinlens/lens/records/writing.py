"""Running a model once, and keeping what it gave at every position.

Which of those positions count is not decided here, since that depends on the other model too.
"""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinlens.errors import InputError
from twinlens.lens import pooling
from twinlens.lens.backends.base import HEAD_INPUT, Head, ModelInfo, SavableHead
from twinlens.lens.backends.batches import field_of, rows_of
from twinlens.lens.components import LOGITS
from twinlens.lens.engine.budget import Progress
from twinlens.lens.engine.layer_checks import is_not_finite
from twinlens.lens.inputs import tokenizer_file
from twinlens.lens.inputs.consistency import tried
from twinlens.lens.inputs.examples import Listed, Streamed
from twinlens.lens.inputs.models import Model
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.records import folder
from twinlens.lens.records.stored_info import stored_info
from twinlens.lens.records.stored_inputs import Tensors, stored_examples, stored_tokens
from twinlens.lens.row_index import Inputs
from twinlens.lens.source import Shared, Source
from twinlens.lens.sources.line_up import example_columns, first_dominates, line_up
from twinlens.lens.sources.model_subject import Call, ModelSubject
from twinlens.lens.sources.open_models import Prepared
from twinlens.support.files import write_whole
from twinlens.support.randomness import stream

SAMPLE_POSITIONS = 1024
"""By default, the layers are kept for as many whole inputs as have about so many positions."""
_FEWEST_SAMPLED = 12
_SAMPLE_BYTES = 250 * 10**6
"""More inputs, up to that least number, are sampled while their layers take less than this."""
_SHARD_BYTES = 2**26
_FLOAT32_BYTES = 4


def write_record(prepared: Prepared, path: Path, origin: str, progress: Progress) -> None:
    examples = prepared.examples
    if isinstance(examples, Streamed):  # a loader may not give the same batches again
        shuffles, batches = examples.may_shuffle, [part.content for part in examples.peek()]
        if shuffles:
            example_columns(examples, prepared.shared)  # which refuses labels and groups
        prepared = replace(prepared, examples=(examples := Streamed(batches)))
    opened = line_up(prepared)
    (subject,) = opened.subjects.values()
    assert isinstance(subject, ModelSubject)
    if callable(subject.model.source.mask):
        raise InputError("A record cannot hold a function as mask=. Put the mask in each batch.")
    if subject.outputs == "classes":
        raise InputError("A record holds scores or values. For predicted classes, use capture.")
    info = _as_recorded(subject, examples)

    with folder.writing(path) as staged:
        tensors: Tensors = {}
        description = {
            "origin": origin,
            "info": stored_info(info),
            "options": _options(subject.model.source),
            "said": subject.model.notes.said,
            "seed": prepared.shared.seed,
            "inputs": stored_examples(examples, tensors, staged),
            **_labels_and_groups(examples, prepared.shared),
            "head": _write_head(subject.head, staged),
            "trials": {
                kind: trial._asdict()
                for kind, trial in tried(subject.model, as_reference=True).items()
            },
        }
        _write_preprocessors(subject.model, examples, tensors, staged)
        _write(staged / folder.INPUTS, tensors)
        description["shards"] = _write_activations(subject, info, opened.inputs, staged, progress)
        write_whole(staged / folder.DESCRIPTION, json.dumps(description, default=str))


def _options(source: Source) -> dict[str, Any]:
    return {"pool": source.pool, "prefix": source.prefix, "mask": source.mask}


def _labels_and_groups(examples: Listed | Streamed, shared: Shared) -> dict[str, Any]:
    """Labels stay as they were given, since they may name classes."""
    if (columns := example_columns(examples, shared)) is None:
        return {"labels": None, "groups": None}
    labels = None if shared.labels is None else columns.column(shared.labels, "labels")
    groups = columns.groups(shared.groups)
    return {
        name: None if x is None else x.tolist()
        for name, x in [("labels", labels), ("groups", groups)]
    }


def _as_recorded(subject: ModelSubject, examples: Listed | Streamed) -> ModelInfo:
    """With the layers that are kept, and the examples that they are kept for."""
    model, info = subject.model, subject.model.info
    info = replace(info, first_dominates=first_dominates(model))
    if model.encoder.vocabulary:
        info = replace(info, classes=None)  # the tokeniser gives them again
    if info.text and model.encoder.text:
        info = replace(info, text=replace(info.text, max_tokens=model.encoder.text.limit))
    if model.source.layers is not None or not model.layers:
        return info

    positions, sizes = _sizes(model, examples)
    if LOGITS not in info.components or info.output_fault:
        # Its last layer is its result, which is needed on every input.
        kept = model.layers if sizes.sum() <= _SAMPLE_BYTES else model.layers[-1:]
        return replace(info, components={name: info.components[name] for name in kept})
    order = np.arange(len(sizes))
    if isinstance(examples, Listed):
        order = stream("examples", model.seed).permutation(order)
    affordable = int(np.sum(sizes[order].cumsum() <= _SAMPLE_BYTES))
    enough = max(_FEWEST_SAMPLED, int(np.sum(positions[order].cumsum() <= SAMPLE_POSITIONS)))
    count = max(1, min(affordable, enough))
    return (
        info
        if count >= len(order)
        else replace(info, layer_examples=sorted(order[:count].tolist()))
    )


def _sizes(model: Model, examples: Listed | Streamed) -> tuple[np.ndarray, np.ndarray]:
    """For each example, about how many positions it has, and the bytes that its layers take."""
    layers = [model.info.components[name] for name in model.layers]
    if model.text and examples.texts:
        tokens = np.array([len(each.ids) for each in model.text.tokens(examples.texts)])
    else:
        first = next(examples.peek() if isinstance(examples, Streamed) else examples.parts())
        length = model.encoder.length(model.encoder.encode(rows_of(first.content, [0])))
        tokens = np.full(examples.count or 0, length or 1)
    positions = [tokens if x.per_token else 0 * tokens + math.prod(x.positions) for x in layers]
    sizes = sum(_FLOAT32_BYTES * x.width * own for x, own in zip(layers, positions, strict=True))
    return np.max(positions, axis=0), np.asarray(sizes)


def _write_preprocessors(
    model: Model, examples: Listed | Streamed, tensors: Tensors, staged: Path
) -> None:
    supplies = model.encoder.supplies
    if supplies.tokenizer is not None:
        supplies.tokenizer.save_pretrained(staged / folder.TOKENIZER)
        # What transformers saves is its own rebuilding, and a candidate may follow the original.
        original = tokenizer_file.path_of(supplies.tokenizer)
        if original and model.source.tokenizer is None and model.info.self_contained:
            shutil.copyfile(original, staged / folder.TOKENIZER / tokenizer_file.NAME)
    if supplies.image_processor is not None:
        supplies.image_processor.save_pretrained(staged / folder.PROCESSOR)
    if model.text and examples.texts:
        tensors |= stored_tokens(model.text.whole(examples.texts))


def _write_head(head: Head | None, staged: Path) -> dict[str, Any] | None:
    if head is None:
        return None
    assert isinstance(head, SavableHead)
    return head.save(staged / folder.HEAD)


def _write(path: Path, tensors: Tensors) -> None:
    # safetensors writes an array's memory as it lies, which would scramble a transposed one.
    write_whole(
        path, safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in tensors.items()})
    )


def _write_activations(
    subject: ModelSubject, info: ModelInfo, inputs: Inputs, staged: Path, progress: Progress
) -> int:
    """It gives the number of shards."""
    shard, written, seen = _Shard(), 0, 0
    for batch in inputs.batches():
        for call in subject.calls(batch):
            for name, example, x in _of_each_example(subject, info, call):
                shard.add(name, example, x)
        if shard.size > _SHARD_BYTES:
            _write(staged / folder.shard_name(written), shard.tensors())
            shard, written = _Shard(), written + 1
        seen += len(batch.of_outputs)
        progress(min(0.99, seen / max(1, inputs.output_rows)))
    _write(staged / folder.shard_name(written), shard.tensors())
    progress(1)
    return written + 1


def _of_each_example(
    subject: ModelSubject, info: ModelInfo, call: Call
) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each component as positions × features, without the padding at its end."""
    model, layers = subject.model, [name for name in info.components if name != LOGITS]
    outputs = [HEAD_INPUT if subject.head else LOGITS] * (LOGITS in info.components)
    sampled = np.isin(call.examples, info.layer_examples or call.examples)
    found = subject.activations(call, layers if sampled.any() else [], outputs)
    if info.text and field_of(call.batch, "input_ids") is not None:
        for name, own in {folder.TOKENS: call, folder.OUTPUT_TOKENS: subject.masked(call)}.items():
            ids = to_numpy(field_of(own.batch, "input_ids"), "input_ids")
            found[name] = ids.astype(np.int32)[..., None]
    for name, x in found.items():
        component = LOGITS if name == HEAD_INPUT else name
        real = model.encoder.real(call.batch, component, x.shape[1]) if x.ndim == 3 else None
        for place, own in enumerate(pooling.by_position(x)):
            if name in layers and not sampled[place]:
                continue
            kept = own if real is None else own[: len(np.trim_zeros(real[place], "b"))]
            counts = kept if real is None else kept[real[place, : len(kept)]]
            if name not in layers and is_not_finite(counts).any():
                raise InputError(
                    f"{model.name} gives NaN or infinity on input {call.examples[place]} (counting "
                    "from 0), so it cannot be a reference. Mend it, or remove that input."
                )
            yield name, int(call.examples[place]), kept.copy()


class _Shard:
    def __init__(self) -> None:
        self._parts: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self.size = 0

    def add(self, name: str, example: int, x: np.ndarray) -> None:
        self._parts[name][example] = x
        self.size += x.nbytes

    def tensors(self) -> Tensors:
        found = {}
        for name, parts in self._parts.items():
            found[f"values/{name}"] = np.concatenate(list(parts.values()))
            found[f"examples/{name}"] = np.array([(n, len(x)) for n, x in parts.items()], np.int64)
        return found
