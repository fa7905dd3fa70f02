"""Whatever one model borrows from another so that they can be compared. It is all decided here,
before any model is run, and each loan is named in the borrower's reading.

How much of a long text they all read is decided with the rows, in `rows.py`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from twinlens.errors import InputError, joined
from twinlens.lens.backends.base import (
    Backend,
    DamagedPreprocessor,
    ModelInfo,
    PreparingTexts,
    Preprocessing,
)
from twinlens.lens.backends.padding import GivenMask
from twinlens.lens.backends.settings import SHAPE, differing_settings
from twinlens.lens.inputs import tokenising
from twinlens.lens.inputs.templates import default_template
from twinlens.lens.io.chats import Chat
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source

Needs = Collection[Literal["texts", "chats", "images"]]
"""What is among the inputs."""
ENCODING = {
    "tokenizer": "tokeniser",
    "chat_template": "chat template",
    "processor": "image processor",
}
"""What turns inputs into a batch: its name in a check's parity, and in words."""
_SHARED_TOKENS = 0.9


@dataclass(frozen=True)
class Supplies:
    """What a model's inputs are prepared with: its own, or borrowed."""

    info: ModelInfo
    mask: GivenMask
    tokenizer: Any = None
    chat_template: Any = None
    image_processor: Any = None
    own_tokenizer: Any = None
    from_reference: frozenset[str] = frozenset()
    """In a check: which of `ENCODING` it takes from the reference."""
    unrelated: bool = False
    """In a check: whether it has another architecture or vocabulary than the reference."""


def lend(
    backends: Mapping[str, Backend],
    sources: Mapping[str, Source],
    needs: Needs,
    notes: Mapping[str, Notes],
    allowed: Collection[str] | None = None,
) -> dict[str, Supplies]:
    """The batches are shared, so a mask that is given for one subject serves for the others.

    In a check, which has the names of the `allowed` differences, the first model is the reference.
    """
    mask = next((source.mask for source in sources.values() if source.mask), None)
    infos = _with_heads({name: backend.info for name, backend in backends.items()}, sources)
    texts = "texts" in needs or "chats" in needs

    own: dict[str, Any] = {}
    for name, info in infos.items():
        if info.text and (info.predicts or (texts and info.takes == "keywords")):
            own[name] = _own_tokenizer(backends[name], sources[name])
    supplies: dict[str, Supplies] = {}
    for name, info in infos.items():
        prepared = info.takes == "keywords"
        has_own = name in own and not isinstance(own[name], InputError)
        found = Supplies(
            info, sources[name].mask or mask, own_tokenizer=own[name] if has_own else None
        )
        if allowed is not None and supplies:
            found = _as_a_candidate(found, backends[name], next(iter(supplies.values())), allowed)
        if name in own and found.tokenizer is None:
            tokenizer = _tokenizer(name, info, own, notes[name])
            if not isinstance(tokenizer, InputError):
                found = replace(found, tokenizer=tokenizer)
            elif texts and prepared:
                raise tokenizer
        if (
            "chats" in needs
            and prepared
            and found.tokenizer is not None
            and not found.chat_template
        ):
            found = replace(found, chat_template=_template(name, found.tokenizer, own, notes[name]))
        if "images" in needs and prepared and info.reads_images and not found.image_processor:
            found = replace(found, image_processor=_image_processor(name, backends, notes[name]))
        if found.from_reference:
            taken = (ENCODING[each] for each in ENCODING if each in found.from_reference)
            notes[name].say(f"scored with the reference's {joined(taken)}")
        supplies[name] = found
    return supplies


def _as_a_candidate(
    own: Supplies, backend: Backend, reference: Supplies, allowed: Collection[str]
) -> Supplies:
    """A copy is scored on the reference's encoding, and its own is tried apart, for parity. Where a
    difference is allowed, it keeps its own if the predictions then still line up."""
    ours, theirs, info = reference.tokenizer, own.own_tokenizer, own.info
    other_shape = differing_settings(reference.info.settings, info.settings).keys() & set(SHAPE)
    same_tokens = ours is None or theirs is None or _same_tokens(reference, own)
    own = replace(own, unrelated=bool(other_shape) or not same_tokens)
    if info.takes != "keywords":
        return own

    taken: dict[str, Any] = {}
    if ours is not None and info.text and same_tokens and not isinstance(backend, PreparingTexts):
        may_keep = own.unrelated or "tokenizer" in allowed
        if theirs is None or reference.info.predicts or not may_keep:
            taken["tokenizer"] = ours
    if "tokenizer" in taken and reference.chat_template:
        template = default_template(theirs)
        keeps = "chat_template" in allowed and _same_answers(
            ours, reference.chat_template, template
        )
        own = replace(own, chat_template=template if keeps else None)
        taken |= {} if keeps else {"chat_template": reference.chat_template}
    if reference.image_processor and info.reads_images:
        may_keep = own.unrelated or "processor" in allowed
        if not (may_keep and _has_image_processor(backend)):
            taken["processor"] = reference.image_processor
    return replace(
        own,
        tokenizer=taken.get("tokenizer"),
        chat_template=taken.get("chat_template", own.chat_template),
        image_processor=taken.get("processor"),
        from_reference=frozenset(taken),
    )


def _same_tokens(reference: Supplies, candidate: Supplies) -> bool:
    """A copy may have a few tokens added or renamed. llama.cpp writes WordPiece's otherwise, with a
    mark at the start of a word in place of one inside it."""
    ours, theirs = reference.tokenizer, candidate.own_tokenizer
    if ours is theirs:
        return True
    our_rows, their_rows = (
        (each.info.text and each.info.text.vocabulary_rows) or len(tokenizer)
        for each, tokenizer in ((reference, ours), (candidate, theirs))
    )
    if min(len(ours), our_rows) > their_rows:
        return False
    expected, found = (
        {(number, token.lstrip("#▁")) for token, number in each.get_vocab().items()}
        for each in (ours, theirs)
    )
    return len(expected & found) >= _SHARED_TOKENS * len(expected)


def _same_answers(tokenizer: Any, ours: str, theirs: str | None) -> bool:
    """Whether two templates give the assistant's turn the same tokens."""
    if theirs is None:
        return False
    chat = Chat.of([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}])
    try:
        found = [tokenising.of_a_chat(tokenizer, each, chat, {}) for each in (ours, theirs)]
    except InputError:
        return False
    expected, own = (ids[assistant].tolist() for ids, assistant in found)
    return bool(expected == own)


def _has_image_processor(backend: Backend) -> bool:
    assert isinstance(backend, Preprocessing)
    return not isinstance(own_or_lack(backend.image_processor), InputError)


def own_or_lack(load: Callable[[], Any]) -> Any:
    """A model's own tokeniser or processor; or else the error that says why it has none."""
    try:
        return load()
    except DamagedPreprocessor:
        raise
    except InputError as error:
        return error


def _with_heads(infos: Mapping[str, ModelInfo], sources: Mapping[str, Source]) -> dict[str, Any]:
    """An export with no config beside it is taken to have the head of its original."""
    originals = [info for info in infos.values() if info.declares_head]
    found = dict(infos)
    for name, info in infos.items():
        if originals and not info.declares_head:
            original = originals[0]
            regresses = original.outputs == "values" and not sources[name].outputs
            found[name] = replace(
                info,
                predicts=original.predicts if info.text else None,
                multi_label=original.multi_label,
                outputs="values" if regresses else info.outputs,
            )
    return found


def _own_tokenizer(backend: Backend, source: Source) -> Any:
    """The one that it was given, or was saved with; or else the error that says why it has none."""
    if source.tokenizer is not None:
        return source.tokenizer
    assert isinstance(backend, Preprocessing)
    return own_or_lack(backend.tokenizer)


def _tokenizer(name: str, info: ModelInfo, own: Mapping[str, Any], notes: Notes) -> Any:
    """Only an export, which need have none beside it, borrows one."""
    if not info.exported or not isinstance(own[name], InputError):
        return own[name]
    for lender, tokenizer in own.items():
        if not isinstance(tokenizer, InputError):
            notes.say(f"with the tokeniser of {lender}")
            return tokenizer
    return InputError(
        f"{name} has no tokeniser, and nor has another subject. Save one beside it, or pass "
        "tokenizer= to twinlens.subject."
    )


def _template(name: str, tokenizer: Any, own: Mapping[str, Any], notes: Notes) -> Any:
    """A base model has none, and takes that of the model that it is compared with."""
    if template := default_template(tokenizer):
        return template
    for lender, other in own.items():
        if template := default_template(other):
            notes.say(f"any chats by the template of {lender}")
            return template
    raise InputError(
        f"{name} has no chat template, and nor has another subject. Give plain texts, or set its "
        "tokeniser's chat_template."
    )


def _image_processor(name: str, backends: Mapping[str, Backend], notes: Notes) -> Any:
    """Only an export, which holds none, borrows one."""
    backend = backends[name]
    assert isinstance(backend, Preprocessing)
    if not isinstance(own := own_or_lack(backend.image_processor), InputError):
        return own
    for lender, other in backends.items() if backend.info.exported else ():
        if not (isinstance(other, Preprocessing) and other.info.reads_images):
            continue
        if not isinstance(lent := own_or_lack(other.image_processor), InputError):
            notes.say(f"with the image processor of {lender}")
            return lent
    raise own


def on_request(infos: Mapping[str, ModelInfo], *, every: bool) -> dict[str, ModelInfo]:
    """Without the components that a model gives only on request, unless another always gives them,
    as an export does, or `every` one is wanted. Those stay only if all the models have them."""
    usual = {x for info in infos.values() for x in info.components if x not in info.on_request}
    common = set.intersection(*(set(info.components) for info in infos.values()))
    wanted = usual | common if every else usual
    return {
        name: replace(
            info,
            components={
                key: component
                for key, component in info.components.items()
                if key in wanted or key not in info.on_request
            },
        )
        for name, info in infos.items()
    }
