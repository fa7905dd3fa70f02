"""A GGUF file's own tokeniser and chat template, behind the part of Hugging Face's interface that
twinlens uses."""

import ctypes as c
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.base import NO_LIMIT
from twinlens.lens.backends.llama.header import Header
from twinlens.lens.backends.llama.library import Model, calling
from twinlens.support.extras import require

SAVED_AS = "tokenizer.gguf"
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
_NORMALISING = (llama.LLAMA_VOCAB_TYPE_WPM, llama.LLAMA_VOCAB_TYPE_UGM)
_FURTHEST_SKIP = 256
"""How many bytes of a text may lie between two tokens, when their places in it are sought."""


class GgufTokenizer:
    is_fast = True
    truncation_side = "right"
    model_max_length = NO_LIMIT
    """A file declares only its model's context length."""
    model_input_names = ("input_ids", "attention_mask")

    def __init__(self, header: Header) -> None:
        self._header, self._model = header, Model(header.path, "tokeniser")
        self._vocabulary = vocabulary = self._model.vocabulary
        self._pieces: dict[int, bytes] = {}
        self.rows = int(llama.llama_vocab_n_tokens(vocabulary))
        """How many tokens there are, with any that only fill out the output layer."""
        self.bos_token_id = self._known(llama.llama_vocab_bos(vocabulary))
        self.eos_token_id = self._known(llama.llama_vocab_eos(vocabulary))
        self.pad_token_id = self._known(llama.llama_vocab_pad(vocabulary))
        self.mask_token_id = self._known(llama.llama_vocab_mask(vocabulary))
        self.bos_token, self.eos_token = (
            None if token is None else self.decode([token])
            for token in (self.bos_token_id, self.eos_token_id)
        )
        self.add_bos_token = bool(llama.llama_vocab_get_add_bos(vocabulary))
        self.add_eos_token = bool(llama.llama_vocab_get_add_eos(vocabulary))
        templates = {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
            for key, text in header.metadata.items()
            if key.startswith(_TEMPLATE) and isinstance(text, str) and text
        }
        several = templates.keys() - {"default"}
        self.chat_template = templates if several else templates.get("default")

    def _known(self, token: int) -> int | None:
        return token if 0 <= token < self.rows else None

    def save_pretrained(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._header.save_metadata(folder / SAVED_AS)

    # Its tokens

    @cached_property
    def _names(self) -> list[str]:
        texts = (llama.llama_vocab_get_text(self._vocabulary, n) for n in range(self.rows))
        names = [text.decode(errors="replace") for text in texts]
        while names and names[-1] == f"[PAD{len(names) - 1}]":  # the converter's filler
            names.pop()
        if llama.llama_vocab_type(self._vocabulary) == llama.LLAMA_VOCAB_TYPE_SPM:
            return [name.replace(" ", "▁") for name in names]  # which it unescapes in added tokens
        return names

    @cached_property
    def _attributes(self) -> np.ndarray:
        return np.array([llama.llama_vocab_get_attr(self._vocabulary, n) for n in range(len(self))])

    def __len__(self) -> int:
        return len(self._names)

    def get_vocab(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._names)}

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str | None]:
        return [self._names[token] if 0 <= token < len(self) else None for token in ids]

    @cached_property
    def all_special_ids(self) -> list[int]:
        return list(np.flatnonzero(self._attributes & _SPECIAL).tolist())

    @cached_property
    def added_tokens_decoder(self) -> dict[int, str]:
        added = self._attributes & (_SPECIAL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return {token: self._names[token] for token in np.flatnonzero(added).tolist()}

    @cached_property
    def end_of_generation_ids(self) -> list[int]:
        """Those that the file declares, and those that llama.cpp knows by their text."""
        return [n for n in range(self.rows) if llama.llama_vocab_is_eog(self._vocabulary, n)]

    # From text to tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in the text are read as such, as llama.cpp's server reads them."""
        data = text.encode(errors="replace")
        room = len(data) + 4
        with calling():
            while True:
                ids = (c.c_int32 * room)()
                count = llama.llama_tokenize(
                    self._vocabulary, data, len(data), ids, room, add_special_tokens, True
                )
                if count >= 0:
                    return list(ids[:count])
                room = -count

    def tokenize(self, text: str) -> list[str | None]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        """The tokens that are put before and after every text."""
        added = self.encode("")
        kind = llama.llama_vocab_type(self._vocabulary)
        opening = int(self.add_bos_token or kind == llama.LLAMA_VOCAB_TYPE_WPM)
        return added[:opening], added[opening:]

    def __call__(
        self,
        text: str | Sequence[str],
        text_pair: Sequence[str] | None = None,
        *,
        add_special_tokens: bool = True,
        truncation: bool = False,
        max_length: int | None = None,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        verbose: bool = False,
    ) -> dict[str, list[Any]]:
        if text_pair is not None:
            raise InputError("A GGUF file reads single texts, and not pairs. Join each pair.")
        before, after = self._ends if add_special_tokens else ([], [])
        most = max(0, max_length - len(before) - len(after)) if truncation and max_length else None
        found: dict[str, list[Any]] = {"input_ids": []}
        for each in [text] if isinstance(text, str) else text:
            ids = self.encode(each, add_special_tokens=False)[:most]
            found["input_ids"].append(before + ids + after)
            if return_special_tokens_mask:
                mask = [1] * len(before) + [0] * len(ids) + [1] * len(after)
                found.setdefault("special_tokens_mask", []).append(mask)
            if return_offsets_mapping:
                spans = [(0, 0)] * len(before) + self._spans(each, ids) + [(0, 0)] * len(after)
                found.setdefault("offset_mapping", []).append(spans)
        return {key: rows[0] for key, rows in found.items()} if isinstance(text, str) else found

    def _spans(self, text: str, ids: Sequence[int]) -> list[tuple[int, int]]:
        """llama.cpp gives no offsets, so each token's piece is sought in the text. One that is not
        there, such as a space that the tokeniser puts first, has an empty span."""
        pieces = list(map(self._piece, ids))
        characters = [character.encode(errors="replace") for character in text]
        if llama.llama_vocab_type(self._vocabulary) in _NORMALISING:
            pieces, characters = list(map(_folded, pieces)), list(map(_folded, characters))
        data, ends = b"".join(characters), list(accumulate(map(len, characters)))
        places, cursor = [], 0
        for piece in pieces:
            start = cursor
            if not data.startswith(piece, cursor):
                piece = piece.strip()
                start = data.find(piece, cursor, cursor + _FURTHEST_SKIP + len(piece))
            start, cursor = (cursor, cursor) if start < 0 else (start, start + len(piece))
            places.append((start, cursor))
        starts, stops = np.array(places, np.int64).reshape(-1, 2).T
        firsts = np.searchsorted(ends, starts, "right")
        lasts = np.where(stops > starts, np.searchsorted(ends, stops) + 1, firsts)
        return list(zip(firsts.tolist(), lasts.tolist(), strict=True))

    # From tokens to text

    def _piece(self, token: int) -> bytes:
        if self._known(token) is None:
            return b""
        if token not in self._pieces:
            size = -llama.llama_token_to_piece(self._vocabulary, token, None, 0, 0, True)
            buffer = c.create_string_buffer(size)
            llama.llama_token_to_piece(self._vocabulary, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    @cached_property
    def _adds_a_space(self) -> bool:
        return b"".join(map(self._piece, self.encode("a", add_special_tokens=False))) == b" a"

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        data = b"".join(self._piece(int(token)) for token in ids if token not in skipped)
        return (data.removeprefix(b" ") if self._adds_a_space else data).decode(errors="replace")

    # Chats

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        """`chat_template` is a template itself, or the name of one of the file's."""
        own = self.chat_template
        templates = own if isinstance(own, dict) else {"default": own} if own else {}
        name = chat_template or ("tool_use" if tools and "tool_use" in templates else "default")
        if chat_template is None and name not in templates:
            raise InputError(f"{self._header.path} has no chat template. Give plain texts.")
        return templates.get(name, name)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        tools: Any = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """llama.cpp's server adds the start and end tokens that the file asks for, unless the
        template has written them. They are in this text, so it is tokenised with none added."""
        templates = require("transformers.utils.chat_template_utils", "gguf", "A chat")
        start, end = self.bos_token or "", self.eos_token or ""
        (text,), _ = templates.render_jinja_template(
            [conversation],
            tools=tools,
            chat_template=self.get_chat_template(chat_template, tools),
            add_generation_prompt=add_generation_prompt,
            **{"bos_token": start, "eos_token": end} | variables,
        )
        text = start + text.removeprefix(start) if self.add_bos_token else text
        text = text.removesuffix(end) + end if self.add_eos_token else text
        return self(text, add_special_tokens=False) if tokenize else text


def _folded(data: bytes) -> bytes:
    """Without the case and the accents, which some tokenisers take away."""
    plain = unicodedata.normalize("NFKD", data.decode(errors="replace")).lower()
    return "".join(x for x in plain if unicodedata.category(x) != "Mn").encode()
