"""Making several models read the same part of each text, and finding what the texts open with."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.notes import Notes
from twinlens.lens.sources.chats import Chat
from twinlens.lens.sources.models.model import Model

SHARED_OPENING = 8
"""So many tokens that every text starts with are a template, and no accident."""

Tokens = Mapping[Model, list[np.ndarray]]


@dataclass(frozen=True)
class Tokenised:
    texts: list[str]
    """Cut, if models with different tokenisers would stop at different places."""
    same: bool
    """Whether every model has the same tokens, after its opening or in its answers."""
    lengths: dict[Model, np.ndarray]
    openings: dict[Model, int]
    """How many tokens of each text are read but not scored."""


def tokenise(models: Sequence[Model], texts: list[str], notes: Notes) -> Tokenised:
    """It lowers the models' `max_tokens` to the least among them, if they have the same tokens."""
    tokens = {model: tokens_of(model, texts, cut=False) for model in models}
    chats = [text for text in texts if isinstance(text, Chat)]
    openings, long = dict.fromkeys(models, 0) if chats else _openings(tokens), set()
    for model, own in tokens.items():
        if over := [number for number, ids in enumerate(own) if len(ids) > model.max_tokens]:
            long.update(over)
            text = (
                f"{len(over):,} of the {len(texts):,} texts are longer than the "
                f"{model.max_tokens:,} tokens that {model.name} can read, and were cut for every "
                "model. Split them to use all of each."
            )
            notes.warn("cut", model.name, text)
    if long:
        if _same(tokens, openings):
            room = min(model.max_tokens - openings[model] for model in models)
            for model in models:
                model.max_tokens = openings[model] + room
        elif not chats:
            texts = [_cut(text, models) if n in long else text for n, text in enumerate(texts)]
        tokens = {model: tokens_of(model, texts) for model in models}
        openings = openings if chats else _openings(tokens)
    lengths = {model: np.array([len(ids) for ids in own]) for model, own in tokens.items()}
    if not (least := np.min([*lengths.values()], axis=0)).all():
        raise InputError(f"Text {least.argmin() + 1} has no tokens. Remove it.")
    if chats:  # their templates may differ
        tokens = {model: [model.written(chat) for chat in chats] for model in models}
    return Tokenised(texts, _same(tokens, openings), lengths, openings)


def tokens_of(model: Model, texts: Sequence[str], *, cut: bool = True) -> list[np.ndarray]:
    chunks = (texts[start : start + 1000] for start in range(0, len(texts), 1000))
    return [np.array(ids, np.int32) for some in chunks for ids in model.tokens(some, cut=cut)]


def _same(tokens: Tokens, openings: Mapping[Model, int]) -> bool:
    first, *others = (
        [ids[openings[model] :].tobytes() for ids in own] for model, own in tokens.items()
    )
    return all(other == first for other in others)


def _openings(tokens: Tokens) -> dict[Model, int]:
    """A start token goes with what follows it. It is all that a model without a prefix loses."""
    shared = {model: _in_common(own) for model, own in tokens.items()}
    if max(shared.values()) >= SHARED_OPENING:
        return shared
    if any(model.prefix for model in tokens):
        return {model: _in_common([*tokens_of(model, [""]), *own]) for model, own in tokens.items()}
    return dict.fromkeys(tokens, 0)


def _in_common(tokens: Sequence[np.ndarray]) -> int:
    """How many tokens they all start with; none, if they are all one text."""
    shortest = min(map(len, tokens))
    starts = np.stack([ids[:shortest] for ids in tokens])
    differ = (starts != starts[0]).any(axis=0)
    if differ.any():
        return int(differ.argmax())
    return shortest if max(map(len, tokens)) > shortest else 0


def _cut(text: str, models: Sequence[Model]) -> str:
    """Up to the last word that every model reads all of."""
    end = len(text)
    for model in models:
        spans = model.spans(text)
        if (excess := len(spans) - model.max_tokens) > 0:
            end = min(end, [start for start, stop in spans if stop > start][-excess:][0])
    whole_words = re.match(r"(?s).*\S(?=\s)", text[: end + 1])
    return whole_words[0] if whole_words else text[:end]
