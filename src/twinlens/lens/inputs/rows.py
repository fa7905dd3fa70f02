"""Which of a model's tokens count. The rules are all here, and are applied to the encodings.

| Tokens | What is done | By |
|---|---|---|
| Padding | It never counts. | `RowRule.counted` |
| The end of a text that is too long for one model | It is cut for all. | `read_alike` |
| A prefix, or an opening that all texts share | It is read but not scored. | `_openings` |
| A chat, or tokens with labels | Only its answers, or labels, count. | `RowRule.counted` |
| A masked language model's predictions | Only those at masked tokens count. | `RowRule.kept` |
| A first position that dominates | It is left out of similarity and of means. | `dominates_*` |
| A first prediction with no start token | A check scores it apart. | `lacks_start_token` |
| Examples beyond a record's sample of layers | Only outputs count. | `RowRule.has_layers` |

The rules read marks that an encoding carries: its mask, `SCORED` at answers and labels, and `ASKED`
at masked tokens. Whether a first position dominates the rows is known only once they are collected,
so `engine/look.py` asks that. `pools.py` says whether a token that counts is a row, or is pooled.
Saved arrays have no tokens, and lose only the padding that `backends/padding.py` finds in them.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinlens.errors import InputError
from twinlens.lens.backends.base import NEXT
from twinlens.lens.backends.batches import ASKED, SCORED, field_of, size_of
from twinlens.lens.components import LOGITS
from twinlens.lens.inputs.models import Model
from twinlens.lens.inputs.text import TextEncoder
from twinlens.lens.io.chats import PartlyScored
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.notes import Notes
from twinlens.lens.pooling import by_position

SHARED_OPENING = 8
"""So many tokens that every text starts with are a template, and no accident."""
SEVERAL_ROWS = ("positions", "words")
"""The pools that give an example more than one row."""

Ids = Mapping[str, list[np.ndarray]]
"""By model, each text's tokens."""


@dataclass(frozen=True)
class RowRule:
    """Which of one model's positions count."""

    model: Model
    pool: str
    drop_first: bool
    opening: int = 0
    """How many tokens of each text are read but not scored."""
    first_dominates: bool = False
    """In some subject, so that it is left out of means and of flattened examples."""
    layer_examples: np.ndarray | None = None
    """The only examples whose layers count, if not all."""

    def skipped(self, name: str) -> int:
        """How many of each example's first positions do not count in a component."""
        layer = None if name == LOGITS else self.model.info.components.get(name)
        if layer and self.pool in ("first", "last"):
            return int(self.drop_first)
        averaged = layer and self.pool in ("mean", "flatten") and len(layer.positions) == 1
        return max(self.opening, int(self.drop_first or bool(averaged and self.first_dominates)))

    def counted(self, name: str, batch: Any, positions: int) -> np.ndarray | None:
        """Examples × positions: those that count. None if they all do."""
        mask = self.model.encoder.real(batch, name, positions)
        if skipped := self.skipped(name):
            mask = np.ones((size_of(batch), positions), bool) if mask is None else mask
            mask = mask & (mask.cumsum(axis=1) > skipped)
        if (scored := field_of(batch, SCORED)) is not None:
            scored = np.pad(to_numpy(scored, SCORED), [(0, 0), (positions - scored.shape[1], 0)])
            return np.asarray(scored if mask is None else mask & scored)
        return mask

    def kept(self, name: str, x: np.ndarray, batch: Any, *, every: bool = False) -> np.ndarray:
        """Examples × positions of x: those that count, or `every` one that is not padding. Of a
        masked language model's predictions, only those at masked tokens are kept."""
        shape, kept = by_position(x).shape[:2], None
        if x.ndim > 2 and every:
            kept = self.model.encoder.real(batch, name, shape[1])
        elif x.ndim > 2:
            kept = self.counted(name, batch, shape[1])
        kept = np.ones(shape, bool) if kept is None else kept
        if name == LOGITS and self.model.fills_in_masks:
            asked = to_numpy(batch[ASKED], ASKED)
            kept = kept & np.pad(asked, [(0, 0), (shape[1] - asked.shape[1], 0)])
        return kept

    def has_layers(self, examples: np.ndarray) -> np.ndarray:
        if self.layer_examples is None:
            return np.ones(len(examples), bool)
        return np.isin(examples, self.layer_examples)


# Texts


@dataclass(frozen=True)
class Reading:
    """How several models read the same texts."""

    texts: list[str]
    """Cut, if models with different tokenisers would stop at different places."""
    encoders: dict[str, TextEncoder]
    """With their limits lowered to the least among them, if they have the same tokens."""
    same: bool
    """Whether every model has the same tokens, after its opening or in its answers."""
    lengths: dict[str, np.ndarray]
    openings: dict[str, int]


def read_alike(encoders: Mapping[str, TextEncoder], texts: list[str], notes: Notes) -> Reading:
    ids = {name: [x.ids for x in encoder.whole(texts)] for name, encoder in encoders.items()}
    chats = isinstance(texts[0], PartlyScored)
    openings = dict.fromkeys(encoders, 0) if chats else _openings(ids, encoders)
    too_long: set[int] = set()
    for name, encoder in encoders.items():
        if over := [number for number, own in enumerate(ids[name]) if len(own) > encoder.limit]:
            too_long.update(over)
            text = (
                f"{len(over):,} of the {len(texts):,} texts are longer than the "
                f"{encoder.limit:,} tokens that {name} can read, and were cut for every model. "
                "Split them to use all of each."
            )
            notes.warn("cut", name, text)
    if too_long:
        if _same(ids, openings):
            room = min(encoder.limit - openings[name] for name, encoder in encoders.items())
            encoders = {n: replace(x, limit=openings[n] + room) for n, x in encoders.items()}
        elif not chats:
            texts = [
                _cut(x, encoders.values()) if n in too_long else x for n, x in enumerate(texts)
            ]
        ids = {name: [x.ids for x in encoder.tokens(texts)] for name, encoder in encoders.items()}
        openings = openings if chats else _openings(ids, encoders)

    lengths = {name: np.array([len(each) for each in own]) for name, own in ids.items()}
    if not (least := np.min([*lengths.values()], axis=0)).all():
        raise InputError(f"Text {least.argmin() + 1} has no tokens. Remove it.")
    if chats:  # their templates may differ
        ids = {n: [x.ids[x.assistant] for x in own.tokens(texts)] for n, own in encoders.items()}
    return Reading(texts, dict(encoders), _same(ids, openings), lengths, openings)


def _same(ids: Ids, openings: Mapping[str, int]) -> bool:
    first, *others = ([x[openings[name] :].tobytes() for x in own] for name, own in ids.items())
    return all(other == first for other in others)


def _openings(ids: Ids, encoders: Mapping[str, TextEncoder]) -> dict[str, int]:
    """A start token goes with what follows it. It is all that a model without a prefix loses."""
    shared = {name: _in_common(own) for name, own in ids.items()}
    if max(shared.values()) >= SHARED_OPENING:
        return shared
    if any(encoder.prefix for encoder in encoders.values()):
        empty = {name: encoder.tokens([""])[0].ids for name, encoder in encoders.items()}
        return {name: _in_common([empty[name], *own]) for name, own in ids.items()}
    return dict.fromkeys(ids, 0)


def _in_common(texts: Sequence[np.ndarray]) -> int:
    """How many tokens they all start with; none, if they are all one text."""
    shortest = min(map(len, texts))
    starts = np.stack([ids[:shortest] for ids in texts])
    differ = (starts != starts[0]).any(axis=0)
    if differ.any():
        return int(differ.argmax())
    return shortest if max(map(len, texts)) > shortest else 0


def _cut(text: str, encoders: Iterable[TextEncoder]) -> str:
    """Up to the last word that every model reads all of."""
    end = len(text)
    for encoder in encoders:
        spans = encoder.spans(text)
        if (excess := len(spans) - encoder.limit) > 0:
            end = min(end, [start for start, stop in spans if stop > start][-excess:][0])
    whole_words = re.match(r"(?s).*\S(?=\s)", text[: end + 1])
    return whole_words[0] if whole_words else text[:end]


def usable_openings(
    models: Sequence[Model], pools: Sequence[str], reading: Reading | None
) -> dict[str, int]:
    """None is left out beside a model that has rows for positions, but shows no tokens."""
    none = {model.name: 0 for model in models}
    for model, pool in zip(models, pools, strict=True):
        sequences = any(model.info.components[name].positions for name in model.layers)
        if not model.encoder.tokenises and sequences and pool not in ("first", "last"):
            if model.source.prefix:
                raise InputError(
                    f"{model.name} does not say which positions are its prefix. Pass "
                    "pool='first' or 'last', or have it return only the positions to score."
                )
            if pool == "positions":
                return none
    return none | reading.openings if reading else none


# The first position


def dominates_the_rows(first: tuple[int, float], others: tuple[int, float]) -> bool:
    """Given how many rows there are of each, and the sum of their squared distances from a typical
    row. First positions all lie one way, so a tenth of the total can decide most scores."""
    (first_rows, first_mass), (other_rows, other_mass) = first, others
    larger = first_mass * other_rows > 5 * other_mass * first_rows
    return larger and first_mass > (first_mass + other_mass) / 10


def dominates_a_mean(model: Model, batch: Any, found: Mapping[str, np.ndarray]) -> bool:
    """Whether, in any of a few examples' layers, it lies so far out that a mean would mostly tell
    an example's length. A mean shrinks it by that length, so the bar is higher than for a row: 25
    times the others' variance. GPT-2's has over a thousand."""
    for name, x in found.items():
        if x.ndim != 3 or name == LOGITS:
            continue
        real = model.encoder.real(batch, name, x.shape[1])
        real = np.ones(x.shape[:2], bool) if real is None else real
        first = real & (real.cumsum(axis=1) == 1)
        others = x[real & ~first].astype(np.float64)
        if len(others) >= 3 and np.isfinite(x[real]).all():
            distance = np.square(x[first] - others.mean(axis=0)).mean()
            if distance > 25 * others.var(axis=0).mean() > 0:
                return True
    return False


def lacks_start_token(model: Model) -> bool:
    """Whether a language model's first prediction rests on one token of the text and nothing else.
    That can swing so far under rounding that it decides a mean over all the predictions."""
    form, text = model.info.text, model.encoder.text
    if model.info.predicts != NEXT or not model.has_targets or form is None:
        return False
    if form.virtual_tokens or (text and text.prefix):
        return False
    ids, mask = to_numpy(model.first["input_ids"], "input_ids"), model.encoder.mask(model.first)
    firsts = ids[np.arange(len(ids)), 0 if mask is None else mask.argmax(axis=1)]
    starts = {form.start_token, *(text.tokenizer.all_special_ids if text else ())}
    return not set(firsts.tolist()) <= starts
