"""An ONNX file as a backend: its outputs, the inner values that are its layers, and its cache."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from twinlens.errors import InputError, Undefined, listing
from twinlens.lens.backends.base import (
    DamagedPreprocessor,
    Edit,
    ModelBatch,
    ModelInfo,
    TextFormat,
    edited,
)
from twinlens.lens.backends.heads import AUDIO_INPUTS, class_names, declared_outputs
from twinlens.lens.backends.matrices import Matrix, Original
from twinlens.lens.backends.model_files import ModelFile
from twinlens.lens.backends.onnx import settings
from twinlens.lens.backends.onnx.feeding import PAST, PRESENT, feed_of, mask_of_tokens
from twinlens.lens.backends.onnx.graph import CACHE_SWITCH
from twinlens.lens.backends.onnx.layers import Layers, Named
from twinlens.lens.backends.onnx.matrices import matrices_of
from twinlens.lens.backends.onnx.sentence import SentenceSettings
from twinlens.lens.backends.onnx.sessions import Sessions, Values, is_float
from twinlens.lens.backends.onnx.structure import is_channels_first, why_not_a_cut
from twinlens.lens.backends.pytorch.wrappers import gives_embedding
from twinlens.lens.backends.settings import shape_of_config
from twinlens.lens.components import EMBEDDING, LAST_STATE, LOGITS, Shape
from twinlens.lens.source import Source
from twinlens.support.extras import require
from twinlens.support.memory import is_out_of_memory, tolerating

_RENAMED = {
    **dict.fromkeys(["sentence_embedding", "image_embeds", "text_embeds"], EMBEDDING),
    "token_embeddings": LAST_STATE,
}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


class OnnxBackend:
    def __init__(self, name: str, source: Source, file: ModelFile) -> None:
        self._name, self._source, self._file = name, source, file
        self._sessions = Sessions(name, file)
        names = [each for each in self._sessions.outputs if not each.startswith(PRESENT)]
        self.outputs: Named = {_RENAMED.get(each, each): each for each in names}
        """What the file gives as it is."""
        if len(self.outputs) == 1 and not {EMBEDDING, LAST_STATE} & self.outputs.keys():
            self.outputs = {LOGITS: names[0]}  # as a module's is
        self._reads_text = "input_ids" in self._sessions.inputs
        embeds = self._reads_text and LOGITS not in self.outputs and gives_embedding(source)
        self.sentence = SentenceSettings.beside(file) if embeds else None
        self.left_out: dict[str, str] = {}
        """As in `Notes`."""
        self._named: Named = {}
        self._hidden: Collection[str] = ()
        self._pools = self._tried = False
        self.info = self._described()

    def release(self) -> None:
        self._sessions.release()

    # What it is

    def _described(self) -> ModelInfo:
        config = self._file.config
        kind, labels = settings.architecture(config), config.get("id2label") or {}
        outputs, multi_label = declared_outputs(kind, config.get("problem_type"), len(labels))
        has_head = LOGITS in self.outputs
        pools_beside = (
            not (self.sentence and self.sentence.obstacle) and EMBEDDING not in self.outputs
        )
        return ModelInfo(
            takes="keywords",
            main_input=self._sessions.main_input,
            text=self._text_format() if self._reads_text else None,
            reads_images=not self._reads_text or "pixel_values" in self._sessions.inputs,
            outputs=self._source.outputs or outputs,
            multi_label=multi_label,
            classes=class_names(kind, labels) if has_head else None,
            predicts=settings.predicts(config) if self._reads_text and has_head else None,
            declares_head=bool(kind) or not has_head,
            weight_bytes=self._file.size,
            releasable=True,
            exported=True,
            padding="masked" if "attention_mask" in self._sessions.inputs else "unmasked",
            pooling=" and ".join(self.sentence.modes) if self.sentence and pools_beside else "",
            settings=shape_of_config(config),
            how_to_call="Give it what it was exported for.",
        )

    def _text_format(self) -> TextFormat:
        fixed, sentence = self._sessions.fixed(1), self.sentence
        declared = (sentence and sentence.max_tokens) or settings.most_tokens(self._file.config)
        return TextFormat(
            max_tokens=fixed or declared,
            fixed_length=fixed,
            stop_tokens=settings.stop_tokens(self._file) if LOGITS in self.outputs else (),
            default_prefix=sentence.default_prefix if sentence else "",
        )

    def tokenizer(self) -> Any:
        tokenizer = self._load_beside("tokeniser", _TOKENIZER_FILES, lambda x: x.tokenizer())
        if self.sentence and self.sentence.max_tokens:  # sentence-transformers puts its own first
            tokenizer.model_max_length = self.sentence.max_tokens
        return tokenizer

    def image_processor(self) -> Any:
        return self._load_beside("image processor", _PROCESSOR_FILES, lambda x: x.image_processor())

    def audio_processor(self) -> Any:
        files = _PROCESSOR_FILES if self._sessions.main_input in AUDIO_INPUTS else ()
        return self._load_beside("feature extractor", files, lambda x: x.audio_processor())

    def _load_beside(self, what: str, files: Sequence[str], load: Callable[[Any], Any]) -> Any:
        if not any(map(self._file.has, files)):
            raise InputError(
                f"{self._name} has no {what}. Save one beside it, or give it batches of arrays."
            )
        require("transformers", "torch", f"The {what} of {self._name}")
        from twinlens.lens.backends.pytorch.hub import Checkpoint

        try:
            return load(Checkpoint(self._file.spec, self._name))
        except InputError as error:
            raise DamagedPreprocessor(str(error)) from None

    # Its layers

    def choose_layers(self, original: ModelInfo | None, *, only_paired: bool) -> None:
        """Settle its components, under the names of the model that it may be an export of."""
        towers = str(self._file.config.get("model_type")).startswith(("clip", "siglip"))
        towers = towers or "text_embeds" in self._sessions.outputs
        layers = Layers(
            self._sessions.graph,
            self._sessions.main_input,
            self.outputs,
            original,
            normalised_last=self._reads_text and not towers,
            only_paired=only_paired,
        )
        self.left_out = {}
        self._pools = self._makes_embedding(original if only_paired else None)
        if (patterns := self._source.layers) is not None:
            made = (LOGITS, EMBEDDING) if self._pools else (LOGITS,)
            inner = layers.chosen([each for each in patterns if each not in made], self._name)
            outputs = {name: value for name, value in self.outputs.items() if name == LOGITS}
        else:
            inner, outputs = layers.usual(), self.outputs
        results_last = sorted(outputs, key=lambda name: name in (EMBEDDING, LOGITS))
        self._named = inner | {name: outputs[name] for name in results_last}
        self._hidden, self._tried = layers.hidden.values(), False
        self.left_out |= layers.left_out
        self.info = replace(self.info, bottleneck_layers=layers.bottlenecks_among(inner))

    def is_an_output(self, name: str) -> bool:
        """Whether a component is what the file gives as it is, or is pooled from that."""
        return name not in self._named or self._named[name] in self.outputs.values()

    def _makes_embedding(self, original: ModelInfo | None) -> bool:
        if not self.sentence or EMBEDDING in self.outputs or LAST_STATE not in self.outputs:
            return False
        if original and EMBEDDING not in original.components:
            return False
        if self.sentence.obstacle:
            self.left_out[EMBEDDING] = f"{EMBEDDING} ({self.sentence.obstacle})"
        return not self.sentence.obstacle

    def _try_layers(self, feed: Values) -> None:
        """On the first batch. Inner values that are not what they were taken for are left out."""
        outputs = list(self.outputs.values())
        inner = {name: value for name, value in self._named.items() if value not in outputs}
        if not inner:
            return
        usual = self._sessions.run(outputs, feed, as_it_is=True)
        try:
            found = self._sessions.tap(list(inner.values()), usual, feed)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._leave_out(inner, f"onnxruntime cannot give them: {error}")
            return
        main = feed[self._sessions.main_input]
        start = main.shape if self._reads_text else main.shape[:1]
        odd = [
            name
            for name, value in inner.items()
            if value in self._hidden
            and (found[value].ndim != 3 or found[value].shape[: len(start)] != start)
        ]
        self._leave_out(odd, "not laid out as examples × positions × features")
        self._leave_out([x for x in inner if not is_float(found[inner[x]])], "not real numbers")

    def _leave_out(self, names: Collection[str], reason: str) -> None:
        if named := [name for name in names if name in (self._source.layers or ())]:
            raise InputError(
                f"Cannot read {listing(named)} of {self._name} ({reason}). Choose others."
            )
        if names:
            self.left_out[reason] = f"{listing(names, 4)} ({reason})"
            self._named = {name: x for name, x in self._named.items() if name not in names}

    def channels_first(self, name: str, axes: int) -> bool | None:
        value = self._named[name]
        if value in self._hidden or (axes == 3 and name in self.outputs):
            return False
        return is_channels_first(self._sessions.graph, value, axes)

    def shapes_until_failure(self, batch: ModelBatch) -> dict[str, Shape]:
        with tolerating(Exception):
            return {name: x.shape for name, x in self.run(batch, None, None).items()}
        return {}

    def matrices(self, originals: Mapping[str, Original]) -> dict[str, Matrix]:
        return matrices_of(self._sessions, originals)

    def how_to_keep(self, precisions: Mapping[str, str]) -> tuple[str, str]:
        return (
            "Quantise the original export again, adding these to any nodes that you excluded",
            f"nodes_to_exclude={list(precisions)!r}",
        )

    # Running

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        feed = feed_of(self._sessions.inputs, batch.inputs, self._name)
        if not (self._named or self._pools):
            self.choose_layers(None, only_paired=False)
        if not self._tried:
            self._try_layers(feed)
            self._tried = True
        pools = self._pools and (record is None or EMBEDDING in record)
        wanted = {name: x for name, x in self._named.items() if record is None or name in record}
        values = [*wanted.values(), *([self.outputs[LAST_STATE]] if pools else [])]
        given = self._run_edited(feed, edit) if edit else self._sessions.run(values, feed)
        found = {name: _widened(given[x]) for name, x in wanted.items() if is_float(given[x])}
        if pools and self.sentence:
            states = _widened(given[self.outputs[LAST_STATE]])
            found[EMBEDDING] = self.sentence.embed(states, mask_of_tokens(batch.inputs))
        if record is None and LOGITS in found:
            self._check_classes(found[LOGITS])
        return found

    def _check_classes(self, logits: np.ndarray) -> None:
        classes = self.info.classes
        if classes and logits.ndim > 1 and len(classes) not in logits.shape[1:]:
            raise InputError(
                f"The config.json beside {self._name} names {len(classes)} classes, but the file "
                f"gives {logits.shape[-1]}. Put its own config there, or move it to another folder."
            )

    def _run_edited(self, feed: Values, edit: Edit) -> Values:
        graph, outputs = self._sessions.graph, list(self.outputs.values())
        for layer in edit:
            if layer not in self._named:
                raise Undefined(f"{layer} is not in the graph of {self._name}")
        layers = {value: name for name, value in self._named.items() if name not in self.outputs}
        layers |= {self._named[name]: name for name in edit}
        if reason := why_not_a_cut(graph, layers):
            raise Undefined(f"the graph of {self._name} cannot be cut, since {reason}")

        def change(value: str, x: np.ndarray) -> np.ndarray:
            for layer in edit:
                if self._named[layer] == value:
                    x = edited(_widened(x), edit[layer]).astype(x.dtype)
            return x

        cuts = [value for value in graph.producers if value in layers]
        try:
            return self._sessions.run_in_parts(cuts, outputs, feed, change)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise Undefined(f"the graph of {self._name} cannot be run in parts ({error})") from None

    def decode(self, ids: np.ndarray, prompt_tokens: int) -> np.ndarray | None:
        sessions = self._sessions
        cache = {x: x.replace(PAST, PRESENT, 1) for x in sessions.inputs if x.startswith(PAST)}
        has_cache = cache and set(cache.values()) <= set(sessions.outputs)
        if not has_cache or LOGITS not in self.outputs or sessions.fixed(1):
            return None
        logits, rows, start = self.outputs[LOGITS], [], 0
        past: Mapping[str, np.ndarray] = {}
        for end in range(max(prompt_tokens, 1), len(ids) + 1):
            batch = {"input_ids": ids[None, start:end], "attention_mask": np.ones((1, end), int)}
            feed = feed_of(sessions.inputs, batch | dict(past), self._name)
            if CACHE_SWITCH in feed:
                feed[CACHE_SWITCH][...] = bool(past)
            found = sessions.run([logits, *cache.values()], feed, as_it_is=True)
            past, start = {name: found[present] for name, present in cache.items()}, end
            rows.append(_widened(found[logits][0, -1]))
        return np.stack(rows)[1 if prompt_tokens else 0 :]


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.result_type(x, np.float32), copy=False)
