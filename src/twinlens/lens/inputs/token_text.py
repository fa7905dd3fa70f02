"""Tokens as text for a person to read, even where one holds only part of a character."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE, as in GPT-2, spells a visible byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(0x100) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(0x100 + place): byte for place, byte in enumerate(_INVISIBLE)}


def token_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The decoded tokens, with each byte of an incomplete character written out, as in `\\xe4`."""
    text = str(tokenizer.decode(list(ids)))
    if _REPLACEMENT not in text:
        return text

    raw = {token: _raw_bytes(tokenizer, token) for token in ids}
    pieces: list[str] = []
    previous: list[int] = []
    for is_raw, group in groupby(ids, key=lambda token: bool(raw[token])):
        run = list(group)
        if is_raw:
            pieces.append(b"".join(raw[token] for token in run).decode(errors="backslashreplace"))
        else:
            # Decoded after the token before it, since SentencePiece drops a text's first space.
            decoded = tokenizer.decode([*previous, *run])
            pieces.append(decoded.removeprefix(tokenizer.decode(previous)))
        previous = run[-1:]
    return "".join(pieces)


def one_token_text(tokenizer: Any, token: int) -> str:
    """With the space that begins a word, which SentencePiece drops from the start of a text."""
    text, name = token_text(tokenizer, [token]), tokenizer.convert_ids_to_tokens([token])[0]
    begins_a_word = isinstance(name, str) and name.startswith(_WORD_START)
    return f" {text}" if begins_a_word and len(text) < len(name) else text


def _raw_bytes(tokenizer: Any, token: int) -> bytes:
    """The bytes of a token that may be part of a character. Any other token gives none."""
    name = tokenizer.convert_ids_to_tokens([token])[0] or ""
    if isinstance(name, bytes):  # as tokenisers built on tiktoken give it
        return name
    if fallback := _BYTE_FALLBACK.fullmatch(name):
        return bytes.fromhex(fallback[1])
    if _REPLACEMENT in tokenizer.decode([token]) and set(name) <= _BYTE_OF.keys():
        return bytes(_BYTE_OF[character] for character in name)
    return b""
