"""The backend for a GGUF file, which llama.cpp runs with the file's own settings and arithmetic."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends import settings
from twinlens.lens.backends.base import (
    HEAD_INPUT,
    NEXT,
    NO_LIMIT,
    Component,
    Edit,
    Head,
    ModelBatch,
    ModelInfo,
    TextFormat,
    edited,
)
from twinlens.lens.backends.infer import gap
from twinlens.lens.backends.llama.head import GgufHead
from twinlens.lens.backends.llama.header import Header
from twinlens.lens.backends.llama.library import Output
from twinlens.lens.backends.llama.matrices import matrices_of, quantize_options
from twinlens.lens.backends.llama.outline import outline_of
from twinlens.lens.backends.llama.running import Runner, Tap
from twinlens.lens.backends.llama.tokenizer import GgufTokenizer
from twinlens.lens.backends.matrices import Matrix, Original
from twinlens.lens.backends.model_files import ModelFile
from twinlens.lens.components import EMBEDDING, LOGITS
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source
from twinlens.support.patterns import select

_HEAD_TOLERANCE = 1e-4
_FLOAT_TYPES = {0, 1, 30}
"""The `ggml_type`s of float32, float16 and bfloat16."""
_FLOAT_TOLERANCE, _QUANTISED_TOLERANCE = 0.01, 0.25
"""Attention adds up in float16, and beside quantised weights the activations are rounded to 8 bits.
When a text is run in other steps, SmolLM2's logits move by 0.0002 and by up to 0.07."""


class LlamaBackend:
    def __init__(self, name: str, source: Source, file: ModelFile, notes: Notes) -> None:
        if source.forward:
            raise InputError(f"{name} is run by llama.cpp, so it takes no forward. Give none.")
        self._name, self._source, self._file = name, source, file
        self._outline = outline_of(file.parts, source.cache_type)
        self._header = Header.of(file.parts)
        self._header.require_float32_vectors()
        self._tokenizer = GgufTokenizer(self._header)
        self._loaded: Runner | None = None
        self._last_state = f"hidden.{self._outline.blocks}"
        self.info = self._described()
        cache = f", with a cache in {source.cache_type}" if source.cache_type else ""
        notes.say(f"run by llama.cpp{cache}")
        if len(self._outline.states) <= self._outline.blocks:
            notes.left_out["unnamed states"] = "the hidden states that llama.cpp does not name"

    @property
    def _runner(self) -> Runner:
        if self._loaded is None:
            self._loaded = Runner(self._file.path, self._outline, self._source.cache_type)
        return self._loaded

    def release(self) -> None:
        self._loaded = None

    # What it is

    def _described(self) -> ModelInfo:
        outline, types = self._outline, {x.ggml_type for x in self._header.tensors.values()}
        in_floats = types <= _FLOAT_TYPES and self._source.cache_type in (None, "f32", "f16")
        return ModelInfo(
            # A flattened layer's width depends on the inputs, so it takes a trial to find.
            components={} if self._source.pool == "flatten" else self._components,
            bottleneck_layers=list(outline.states),
            outputs=self._source.outputs or "scores",
            predicts=NEXT if outline.predicts else None,
            takes="keywords",
            main_input="input_ids",
            text=self._text_format(),
            settings=self._settings(),
            tolerance=_FLOAT_TOLERANCE if in_floats else _QUANTISED_TOLERANCE,
            weight_bytes=self._file.size,
            releasable=True,
            self_contained=True,
            padding="never",
            pooling=outline.pooling or "",
            how_to_call="Give it texts, or ids of its own tokens.",
        )

    @cached_property
    def _components(self) -> dict[str, Component]:
        outline, patterns = self._outline, self._source.layers
        found = dict.fromkeys(outline.states, Component(outline.width, (1,), per_token=True))
        if outline.pooling:
            found[EMBEDDING] = Component(outline.embedding_width)
        if patterns is not None:
            named = select(found, [each for each in patterns if each != LOGITS], self._name)
            found = {name: found[name] for name in named}
        if outline.predicts:
            found[LOGITS] = Component(self._tokenizer.rows, (1,), per_token=True)
        return found

    def _text_format(self) -> TextFormat:
        tokenizer, metadata = self._tokenizer, self._header.metadata
        stops = tokenizer.end_of_generation_ids if self._outline.predicts else []
        declared = {metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom")}
        starts = tokenizer.add_bos_token or "tokenizer.ggml.bos_token_id" in metadata
        return TextFormat(
            max_tokens=self._outline.max_tokens or NO_LIMIT,
            pad_token=0,
            start_token=tokenizer.bos_token_id if starts else None,
            vocabulary_rows=tokenizer.rows,
            stop_tokens=[token for token in stops if token in declared],
            implied_stop_tokens=[token for token in stops if token not in declared],
        )

    def _settings(self) -> settings.Settings:
        """With llama.cpp's defaults for the rope settings that the file leaves out."""
        setting = self._header.setting
        epsilon = setting("attention.layer_norm_rms_epsilon")
        found = {
            settings.BLOCKS: self._outline.blocks,
            settings.WIDTH: self._outline.width,
            settings.NORM_EPSILON: epsilon or setting("attention.layer_norm_epsilon"),
        }
        if window := setting("attention.sliding_window"):  # some architectures have theirs built in
            found[settings.SLIDING_WINDOW] = settings.sliding_window(
                window, self._outline.max_tokens
            )
        if self._outline.rotary:
            found[settings.ROPE_BASE] = setting("rope.freq_base") or 10_000.0
            found[settings.ROPE_SCALING] = self._rope_scaling()
        return {name: value for name, value in found.items() if value}

    def _rope_scaling(self) -> str:
        header, setting = self._header, self._header.setting
        if "rope_factors_long.weight" in header.tensors:
            return settings.rope_scaling("longrope")
        return settings.rope_scaling(
            setting("rope.scaling.type") or "linear",
            setting("rope.scaling.factor") or setting("rope.scale_linear") or 1,
            setting("rope.scaling.original_context_length") or self._outline.max_tokens,
            header.floats("rope_freqs.weight"),
        )

    def tokenizer(self) -> Any:
        return self._tokenizer

    def image_processor(self) -> Any:
        raise InputError(f"{self._name} is given only text. Give it a file of texts or chats.")

    def matrices(self, originals: Mapping[str, Original]) -> dict[str, Matrix]:
        return matrices_of(self._header, originals)

    def how_to_keep(self, precisions: Mapping[str, str]) -> tuple[str, str]:
        step = "Run your llama-quantize command again, with these options before all that it had"
        return step, quantize_options(precisions)

    # Running

    def run(
        self, batch: ModelBatch, record: Collection[str] | None, edit: Edit | None
    ) -> dict[str, np.ndarray]:
        """Each text is run alone, without its padding, which gets zeros. No state of the whole
        batch exists at once, so an edit is made on NaN, and what it writes there is put in."""
        (ids, real), edit = self._tokens(batch), edit or {}
        names = list(self._components) if record is None else list(record)
        wanted = [self._last_state if name == HEAD_INPUT else name for name in names]
        shape = (*ids.shape, self._outline.width)
        replacements = {
            name: np.asarray(edited(np.full(shape, np.nan, np.float32), change))
            for name, change in edit.items()
            if name in self._outline.states
        }
        states = [name for name in self._outline.states if name in (*wanted, *replacements)]
        found = {name: np.zeros(shape, np.float32) for name in states}
        output: Output = "states"
        if LOGITS in wanted:
            output, found[LOGITS] = "logits", np.zeros((*ids.shape, self._tokenizer.rows), "f4")
        elif self._outline.pooling:
            size = len(ids), self._outline.embedding_width
            output, found[EMBEDDING] = "embedding", np.zeros(size, np.float32)

        for example in np.flatnonzero(real.any(axis=1)):
            places = np.flatnonzero(real[example])
            text = example, slice(places[0], places[-1] + 1)
            taps = {
                self._outline.states[name]: Tap(
                    found[name][text], replacements[name][text] if name in replacements else None
                )
                for name in states
            }
            runner = self._begin(output, len(places))
            for rows in runner.steps(ids[text], taps, every_token=True):
                if output == "logits":
                    found[LOGITS][text][rows] = runner.logits(rows)
            if output == "embedding":
                found[EMBEDDING][example] = runner.embedding()

        for name in (edit.keys() & found.keys()) - replacements.keys():
            found[name] = edited(found[name], edit[name])
        return {name: found[own] for name, own in zip(names, wanted, strict=True)}

    def _tokens(self, batch: ModelBatch) -> tuple[np.ndarray, np.ndarray]:
        """Examples × positions: the ids, and which of them are not padding."""
        ids = to_numpy(batch.inputs.get("input_ids", ()), "input_ids")
        if ids.ndim != 2 or ids.dtype.kind not in "iu":
            raise InputError(f"{self._name} takes texts, or token ids as examples × positions.")
        mask = batch.inputs.get("attention_mask", np.ones(ids.shape))
        real = to_numpy(mask, "The mask") != 0
        if (np.diff(real, axis=1, prepend=False, append=False).sum(axis=1) > 2).any():
            raise InputError(f"{self._name} takes no padding inside a text. Move it to the end.")
        if (unknown := real & ((ids < 0) | (ids >= self._tokenizer.rows))).any():
            raise InputError(
                f"{self._name} has {self._tokenizer.rows:,} tokens, but was given the id "
                f"{ids[unknown][0]}. Give it texts, or ids of its own tokens."
            )
        return ids, real

    def _begin(self, output: Output, tokens: int) -> Runner:
        if tokens > (most := self._outline.max_tokens or NO_LIMIT):
            raise InputError(
                f"{self._name} reads at most {most:,} tokens, but was given {tokens:,}. Shorten "
                "the inputs."
            )
        self._runner.begin(output, tokens)
        return self._runner

    def head(self, batch: ModelBatch) -> Head | None:
        if not self._outline.predicts or self._last_state not in self._outline.states:
            return None
        found, real = self.run(batch, [HEAD_INPUT, LOGITS], None), self._tokens(batch)[1]
        for head in GgufHead.candidates(self._header, self._tokenizer.rows, self._outline.width):
            if gap(head(found[HEAD_INPUT][real]), found[LOGITS][real]) <= _HEAD_TOLERANCE:
                return head
        return None

    def generate(
        self, prompts: Sequence[np.ndarray], most_tokens: int, stop_token: int | None
    ) -> list[tuple[list[int], bool]]:
        stops = {*self._tokenizer.end_of_generation_ids, stop_token}
        return [self._continued(prompt, most_tokens, stops) for prompt in prompts]

    def _continued(
        self, prompt: np.ndarray, most_tokens: int, stops: Collection[int | None]
    ) -> tuple[list[int], bool]:
        room = min(most_tokens, (self._outline.max_tokens or NO_LIMIT) - len(prompt))
        runner, written = self._begin("logits", len(prompt) + max(0, room)), list[int]()
        while len(written) < room:
            token = int(runner.next_logits(np.array(written[-1:]) if written else prompt).argmax())
            written.append(token)
            if token in stops:
                return written, True
        return written, False

    def decode(self, ids: np.ndarray, prompt_tokens: int) -> np.ndarray | None:
        if not self._outline.predicts:
            return None
        runner = self._begin("logits", len(ids))
        if prompt_tokens:
            runner.next_logits(ids[:prompt_tokens])
        logits = [runner.next_logits(token) for token in ids[prompt_tokens:, None]]
        return np.array(logits, np.float32).reshape(-1, self._tokenizer.rows)
