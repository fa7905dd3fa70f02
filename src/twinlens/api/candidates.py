"""Telling several candidates by name from one candidate's saved arrays, which are a mapping too."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, listing
from twinlens.lens.backends.choose import is_model
from twinlens.lens.components import LOGITS
from twinlens.lens.io.captured import Captured
from twinlens.lens.io.formats import stem_of
from twinlens.lens.source import Source
from twinlens.support.extras import is_a
from twinlens.support.text import encodable

MOST_CANDIDATES = 100
_HOW_TO_SAY = (
    "For several candidates, wrap each in twinlens.subject(...). For one candidate's arrays, wrap "
    "the whole mapping in it."
)


def named_candidates(reference: Source, given: Any, input_sets: Any) -> dict[str, Any] | None:
    """None if what was given is one candidate.

    A mapping is one candidate if it holds arrays, or if its keys are the sets of inputs for which
    the reference was saved. Otherwise each of its values is a candidate.
    """
    if isinstance(given, list | tuple) and given and all(map(_is_subject, given)):
        raise InputError("Give several candidates by name, as in {'q4': first, 'q8': second}.")
    if not isinstance(given, Mapping) or isinstance(given, Captured) or not given:
        return None
    subjects = [name for name, value in given.items() if _is_subject(value)]
    arrays = [name for name, value in given.items() if not _may_be_candidate(value)]
    if subjects and arrays:
        raise InputError(
            f"Among the candidates, {subjects[0]!r} is a whole subject, but {arrays[0]!r} may be "
            f"one layer. {_HOW_TO_SAY}"
        )
    if not subjects and _is_by_set(reference, given, input_sets):
        return None
    if arrays:
        _refuse_if_each_could_be_one(reference.value, given)
        return None
    if odd := [name for name in given if not (isinstance(name, str) and name.strip())]:
        raise InputError(f"A candidate's name is {odd[0]!r}. Name each with some text.")
    if len(given) > MOST_CANDIDATES:
        raise InputError(f"There are {len(given):,} candidates. Give up to {MOST_CANDIDATES}.")
    return {encodable(name): value for name, value in given.items()}


def _is_subject(value: Any) -> bool:
    """Whether it can be nothing else: neither a layer, nor a set's saved arrays."""
    checkpoint = is_a(value, "twinlens.lab.analysis.network", "Network")
    return isinstance(value, Source) or checkpoint or is_model(Source(value))


def _may_be_candidate(value: Any) -> bool:
    return _is_subject(value) or isinstance(value, str | PathLike | Mapping)


def _is_by_set(reference: Source, given: Mapping[Any, Any], input_sets: Any) -> bool:
    value = reference.value
    if _is_subject(value):
        return False
    if isinstance(input_sets, Iterable):
        return any(name in given for name in input_sets if isinstance(name, str))
    if isinstance(value, Mapping):
        return any(isinstance(value.get(name), Mapping) for name in given)
    if isinstance(value, str | PathLike) and (folder := Path(value).expanduser()).is_dir():
        held = {name for path in folder.iterdir() for name in (path.name, stem_of(path))}
        return all(name in held and isinstance(own, Mapping) for name, own in given.items())
    return False


def _refuse_if_each_could_be_one(reference: Any, given: Mapping[Any, Any]) -> None:
    """Against one array, all but the last of several layers would go unchecked."""
    own = reference if isinstance(reference, Mapping) else {LOGITS: reference}
    if len(own) != 1 or len(given) < 2 or {*own, LOGITS} & set(given):
        return
    (only,) = own.values()
    shapes = {tuple(getattr(value, "shape", ())) for value in given.values()}
    if hasattr(only, "shape") and shapes == {tuple(np.shape(only))}:
        raise InputError(
            f"The arrays {listing(given)} may be several candidates, or the layers of one. "
            f"{_HOW_TO_SAY}"
        )
