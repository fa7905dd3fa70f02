"""The rows about how the candidate reads text, and where it stops writing."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from twinlens.errors import joined
from twinlens.lens.backends.base import DECODED, NEXT, NO_LIMIT, TextFormat
from twinlens.lens.backends.settings import (
    NONE,
    OF_POSITIONS,
    differing_settings,
)
from twinlens.lens.check.parity.rows import DIFFERS, NOT_TRIED, SAME, Row, shown
from twinlens.lens.check.parity.tokens import Tokenizers
from twinlens.lens.inputs.models import Model
from twinlens.lens.inputs.templates import default_template
from twinlens.lens.inputs.token_text import one_token_text

_NO_TOKENIZER = "it has no tokeniser of its own"


def text_rows(reference: Model, candidate: Model, texts: Mapping[int, str]) -> Iterator[Row]:
    ours, theirs = (model.encoder.supplies.own_tokenizer for model in (reference, candidate))
    if ours is None:
        return
    known = reference.text.known if reference.text and not reference.text.prefix else {}
    both = None if theirs is None else Tokenizers(ours, theirs, texts, known)
    writes = reference.info.predicts in (NEXT, DECODED)
    if both:
        yield _lost_prefix(reference, candidate) or both.tokenizer_row()
    elif candidate.info.self_contained and candidate.info.text:
        yield Row("tokenizer", DIFFERS, "it has none that can be loaded, and the reference has one")
    else:
        yield Row("tokenizer", NOT_TRIED, _NO_TOKENIZER)
    if default_template(ours):
        yield both.template_row() if both else Row("chat_template", NOT_TRIED, _NO_TOKENIZER)
    if writes and _stops(reference):
        yield _stop_tokens(reference, candidate)
    yield _context_length(reference, candidate, both, texts)


def _lost_prefix(reference: Model, candidate: Model) -> Row | None:
    """A sentence-transformers model may put a prompt of its own before every text."""
    ours, theirs = reference.info.text, candidate.info.text
    given = reference.source.prefix is not None or candidate.source.prefix is not None
    if given or not (ours and theirs and candidate.info.self_contained):
        return None
    if ours.default_prefix == theirs.default_prefix:
        return None
    prompts = shown(theirs.default_prefix), shown(ours.default_prefix)
    return Row(
        "tokenizer", DIFFERS, "its default prompt is {}, and the reference's {}".format(*prompts)
    )


# Stop tokens


def _end_token(model: Model) -> set[int]:
    tokenizer = model.encoder.supplies.own_tokenizer
    token = None if tokenizer is None else tokenizer.eos_token_id
    return set() if token is None else {int(token)}


def _stops(model: Model) -> set[int]:
    """Those that its own engine is told to stop at."""
    return set((model.info.text or TextFormat()).stop_tokens) or _end_token(model)


def _stop_tokens(reference: Model, candidate: Model) -> Row:
    """Some servers also stop at a tokeniser's end token, and llama.cpp adds some by their text."""
    if not _stops(candidate) and not candidate.info.self_contained:
        return Row("stop_tokens", NOT_TRIED, "it declares none")
    ours, theirs = (model.info.text or TextFormat() for model in (reference, candidate))
    permitted = _stops(reference) | _end_token(reference) | set(ours.implied_stop_tokens)
    strange = (_stops(candidate) | _end_token(candidate)) - permitted
    # Whoever calls an export chooses its stops. Any other engine stops only where it is told to.
    stops = (
        _stops(candidate) if candidate.info.exported or not ours.stop_tokens else theirs.stop_tokens
    )
    missing = _stops(reference) - set(stops) - set(theirs.implied_stop_tokens)
    tokenizer = reference.encoder.supplies.own_tokenizer
    faults = []
    if missing:
        faults.append(f"it does not stop at {_named(tokenizer, missing)}, as the reference does")
    if strange:
        faults.append(f"it ends at {_named(tokenizer, strange)}, where the reference goes on")
    if faults:
        return Row("stop_tokens", DIFFERS, ", and ".join(faults))
    return Row("stop_tokens", SAME, f"it stops at {_named(tokenizer, _stops(reference))}")


def _named(tokenizer: Any, tokens: Collection[int]) -> str:
    return joined(
        f"{one_token_text(tokenizer, token)!r} ({token})"
        if 0 <= token < len(tokenizer)
        else f"token {token}"
        for token in sorted(tokens)
    )


# How much of a text it reads


def _limit(model: Model) -> int:
    tokenizer = model.encoder.supplies.own_tokenizer
    declared = NO_LIMIT if tokenizer is None else tokenizer.model_max_length
    return int(min(declared, (model.info.text or TextFormat()).max_tokens))


def _context_length(
    reference: Model, candidate: Model, both: Tokenizers | None, texts: Mapping[int, str]
) -> Row:
    name, ours, theirs = "context_length", _limit(reference), _limit(candidate)
    reads = "any number" if ours >= NO_LIMIT else f"{ours:,}"
    if theirs < ours:
        return Row(
            name, DIFFERS, f"it reads {theirs:,} tokens of a text, and the reference {reads}"
        )
    if both and both.their_file and (baked := both.their_file.truncation):
        also = both.our_file and both.our_file.truncation
        if baked < min(ours, also or ours):
            cut = f"its tokenizer.json cuts every text to {baked:,} tokens"
            return Row(name, DIFFERS, f"{cut}, and the reference reads {reads}")
    if theirs >= NO_LIMIT > ours and not candidate.info.self_contained:
        return Row(name, NOT_TRIED, "it declares no limit")
    if theirs > ours and (number := _first_read_further(reference, candidate, texts)) is not None:
        return Row(
            name, DIFFERS, f"it reads on in example {number}, past the reference's {reads} tokens"
        )
    more = f", and it can read {theirs:,}" if ours < theirs < NO_LIMIT else ""
    return Row(name, SAME, f"the reference reads {reads} of a text's tokens{more}")


def _first_read_further(reference: Model, candidate: Model, texts: Mapping[int, str]) -> int | None:
    """To read more changes no prediction of a decoder, and an export is cut by whoever calls it."""
    if reference.info.predicts == NEXT or candidate.info.exported or reference.text is None:
        return None
    limit, tokens = _limit(reference), reference.text.whole(list(texts.values()))
    return next((n for n, own in zip(texts, tokens, strict=True) if len(own.ids) > limit), None)


def position_rows(reference: Model, candidate: Model) -> Iterator[Row]:
    """A row of its own, so that to allow a shorter context does not allow a wrong rope base."""
    expected, found = reference.info.settings, candidate.info.settings
    known = [name for name in OF_POSITIONS if name in expected and name in found]
    changes = [
        f"its {name} is {_written(theirs)}, where the reference's is {_written(ours)}"
        for name, (ours, theirs) in differing_settings(expected, found).items()
        if name in known
    ]
    if changes:
        yield Row("positions", DIFFERS, ", and ".join(changes))
    elif any(expected[name] != NONE for name in known):
        yield Row("positions", SAME, f"it has the same {joined(known)}")


def _written(setting: float | str) -> str:
    return repr(setting) if isinstance(setting, str) else f"{setting:,.10g}"
