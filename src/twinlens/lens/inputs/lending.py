"""Whatever one model borrows from another so that they can be compared. It is all decided here,
before any model is run, and each loan is named in the borrower's reading.

How much of a long text they all read is decided with the rows, in `rows.py`.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from twinlens.errors import InputError
from twinlens.lens.backends.base import Backend, ModelInfo, Preprocessing
from twinlens.lens.backends.padding import GivenMask
from twinlens.lens.notes import Notes
from twinlens.lens.source import Source

Needs = Collection[Literal["texts", "chats", "images"]]
"""What is among the inputs."""


@dataclass(frozen=True)
class Supplies:
    """What a model's inputs are prepared with: its own, or borrowed."""

    info: ModelInfo
    mask: GivenMask
    tokenizer: Any = None
    chat_template: Any = None
    image_processor: Any = None


def lend(
    backends: Mapping[str, Backend],
    sources: Mapping[str, Source],
    needs: Needs,
    notes: Mapping[str, Notes],
) -> dict[str, Supplies]:
    """The batches are shared, so a mask that is given for one subject serves for the others."""
    mask = next((source.mask for source in sources.values() if source.mask), None)
    infos = _with_heads({name: backend.info for name, backend in backends.items()}, sources)
    prepared = [name for name, info in infos.items() if info.takes == "keywords"]
    texts = "texts" in needs or "chats" in needs

    own: dict[str, Any] = {}
    for name, info in infos.items():
        if info.text and (info.predicts or (texts and name in prepared)):
            own[name] = _own_tokenizer(backends[name], sources[name])
    supplies = {}
    for name, info in infos.items():
        found = Supplies(info, sources[name].mask or mask)
        if name in own:
            tokenizer = _tokenizer(name, info, own, notes[name])
            if isinstance(tokenizer, InputError) and texts and name in prepared:
                raise tokenizer
            found = replace(
                found, tokenizer=None if isinstance(tokenizer, InputError) else tokenizer
            )
        if "chats" in needs and name in prepared and found.tokenizer is not None:
            found = replace(found, chat_template=_template(name, found.tokenizer, own, notes[name]))
        if "images" in needs and name in prepared and info.reads_images:
            found = replace(found, image_processor=_image_processor(name, backends, notes[name]))
        supplies[name] = found
    return supplies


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
    try:
        return backend.tokenizer()
    except InputError as error:
        return error


def _tokenizer(name: str, info: ModelInfo, own: Mapping[str, Any], notes: Notes) -> Any:
    """Only an export, which need have none beside it, borrows one."""
    assert info.text is not None
    if info.text.tokenizer == "required" or not isinstance(own[name], InputError):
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
    if tokenizer.chat_template:
        return tokenizer.get_chat_template()
    for lender, other in own.items():
        if not isinstance(other, InputError) and other.chat_template:
            notes.say(f"any chats by the template of {lender}")
            return other.get_chat_template()
    raise InputError(
        f"{name} has no chat template, and nor has another subject. Give plain texts, or set its "
        "tokeniser's chat_template."
    )


def _image_processor(name: str, backends: Mapping[str, Backend], notes: Notes) -> Any:
    """Only an export, which holds none, borrows one."""
    backend = backends[name]
    assert isinstance(backend, Preprocessing)
    try:
        return backend.image_processor()
    except InputError:
        for lender, other in backends.items() if backend.info.exported else ():
            if isinstance(other, Preprocessing) and other.info.reads_images:
                with suppress(InputError):
                    processor = other.image_processor()
                    notes.say(f"with the image processor of {lender}")
                    return processor
        raise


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
