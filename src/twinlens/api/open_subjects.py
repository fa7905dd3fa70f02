"""From what a user passes to subjects, and the rows that they share in each set of inputs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from twinlens.errors import InputError, listing, naming, unknown
from twinlens.lens.backends.choose import is_model, refuse_placement
from twinlens.lens.records.folder import is_record
from twinlens.lens.records.replaying import with_records
from twinlens.lens.source import Shared, Source
from twinlens.lens.sources.line_up import line_up
from twinlens.lens.sources.open_arrays import open_arrays
from twinlens.lens.sources.open_models import prepare
from twinlens.lens.sources.remembering import Remembered
from twinlens.lens.subjects import Opened
from twinlens.support import manifest
from twinlens.support.extras import is_a

MOST_SETS = 100


def kind_of(source: Source) -> str:
    value = source.value
    named = isinstance(value, str) and value.startswith("run:")
    if named or is_a(value, "twinlens.lab.analysis.network", "Network"):
        return "checkpoint"
    if is_record(value):
        return "model"
    if hasattr(value, "run") and (isinstance(value, type) or not is_model(source)):
        raise InputError(
            "A backend is an instance of a class with run(batch, record, edit), and with "
            "info = twinlens.ModelInfo()."
        )
    if hasattr(value, "predict") and not is_model(source):
        raise InputError(
            f"A {type(value).__name__} cannot be called, so pass a function that runs it, such as "
            "its .predict or .predict_proba."
        )
    return "model" if is_model(source) else "arrays"


def refuse_path_of_no_model(source: Source) -> None:
    """For a subject that was taken for saved arrays, where a model is due."""
    if not isinstance(source.value, str | PathLike) or kind_of(source) != "arrays":
        return
    path = os.path.expanduser(source.value)  # noqa: PTH111 - unlike pathlib, these never raise
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(
            f"{source.value} does not exist. Correct the path; or, for a model on the Hugging Face "
            f"hub, write hf:{source.value}."
        )
    if Path(path, "config.json").is_file():
        raise InputError(f"{source.value} holds a Hugging Face model. Write hf:{source.value}.")
    if Path(path, manifest.NAME).is_file():
        raise InputError(
            f"{source.value} holds twinlens's results, or a record that has lost its record.json. "
            "Give a model, or a whole record."
        )


def by_set(shared: Shared, input_sets: Any, sources: Mapping[str, Source]) -> dict[str, Shared]:
    """What is shared in each set. Inputs that are not in sets make one, with no name."""
    if input_sets is None:
        nested = [_nested_sets(source.value) for source in sources.values()]
        input_sets = list(dict.fromkeys(chain(*nested))) or None
    if input_sets is None:
        if isinstance(shared.labels, Mapping) or isinstance(shared.groups, Mapping):
            raise InputError(
                "Labels or groups by name are for input_sets. Give an array or a file."
            )
        return {"": shared}
    if shared.inputs is not None:
        raise InputError("inputs and input_sets both give the inputs. Give only one.")
    names = list(input_sets) if isinstance(input_sets, Mapping | list | tuple) else []
    named = all(isinstance(name, str) and name for name in names)
    saved = all(kind_of(source) == "arrays" for source in sources.values())
    if not (named and 0 < len(names) <= MOST_SETS and (saved or isinstance(input_sets, Mapping))):
        raise InputError(
            f"Give input_sets by name, up to {MOST_SETS} of them, as in "
            "{'held_out': inputs, 'shifted': others}."
        )
    for name, inputs in input_sets.items() if isinstance(input_sets, Mapping) else ():
        if inputs is None and not saved:
            raise InputError(f"The set {name!r} has no inputs. Write --input-set NAME=PATH.")
        if saved and isinstance(inputs, str | PathLike):
            raise InputError(
                f"Saved activations are not run on {inputs}. Give only the set's name."
            )
    labels, groups = _each(shared.labels, "labels", names), _each(shared.groups, "groups", names)
    return {
        name: replace(
            shared,
            inputs=None if saved else input_sets[name],
            labels=labels.get(name),
            groups=groups.get(name),
        )
        for name in names
    }


def _nested_sets(value: Any) -> list[str]:
    """Saved layers are never nested, so a mapping of mappings is `{set: {layer: array}}`."""
    nested = isinstance(value, Mapping) and all(isinstance(x, Mapping) for x in value.values())
    return list(value) if nested else []


def _each(given: Any, what: str, names: Iterable[str]) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InputError(
            f"Each set has its own {what}. Give them by its name, as in {what}={{NAME: ...}} or "
            f"--{what} NAME=FILE, for: {listing(names)}."
        )
    if strange := [name for name in given or () if name not in names]:
        raise unknown(f"set in {what}:", strange[0], names)
    return given or {}


def open_subjects(
    sources: Mapping[str, Source], shared: Shared, remembered: Remembered | None = None
) -> Opened:
    return open_sets(sources, {"": shared}, remembered)[""]


def common_kind(sources: Mapping[str, Source], sets: Mapping[str, Shared]) -> str:
    kinds = {kind_of(source): name for name, source in sources.items()}
    if len(kinds) > 1 or any(shared.inputs is not None for shared in sets.values()):
        for source in sources.values():
            refuse_path_of_no_model(source)
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InputError(
            f"{first} and {second} are different kinds of subject, so their rows cannot be lined "
            "up. Use twinlens.capture to turn a model into arrays, and compare those."
        )
    return next(iter(kinds))


def open_sets(
    sources: Mapping[str, Source], sets: Mapping[str, Shared], remembered: Remembered | None = None
) -> dict[str, Opened]:
    """A model that is `remembered` is run only on the batches that are new to it."""
    kind = common_kind(sources, sets)
    if kind == "model":
        return _alike(_open_models(sources, sets, remembered))
    for name, source in sources.items():
        refuse_placement(name, source)
    if any(shared.generate for shared in sets.values()):
        raise InputError("Only a chat model can generate replies. Leave out generate.")
    opened = {}
    for split, shared in sets.items():
        with naming(split):
            if kind == "arrays":
                opened[split] = open_arrays(sources, shared, split)
            else:
                from twinlens.lab.analysis.open_checkpoints import (
                    open_checkpoints,
                )  # only these need JAX

                opened[split] = open_checkpoints(sources, shared)
    return _alike(opened)


def _open_models(
    sources: Mapping[str, Source], sets: Mapping[str, Shared], remembered: Remembered | None
) -> dict[str, Opened]:
    sources, sets, given = with_records(sources, sets)
    if remembered and remembered.name in given:  # a record has been run already
        remembered = None
    if remembered:
        memory = next(iter(sets.values())).memory
        given[remembered.name] = remembered.backend(sources[remembered.name], memory)
    opened = {}
    for split, prepared in prepare(sources, sets, given).items():
        with naming(split):
            opened[split] = line_up(prepared)
    return {split: remembered.within(x) if remembered else x for split, x in opened.items()}


def _alike(opened: dict[str, Opened]) -> dict[str, Opened]:
    (first, one), *others = opened.items()
    for split, other in others:
        for name, subject in other.subjects.items():
            if odd := subject.widths.keys() ^ one.subjects[name].widths.keys():
                raise InputError(
                    f"{name} has {listing(sorted(odd))} on only one of the sets {first!r} and "
                    f"{split!r}. Give it the same components, and inputs of one kind, in each."
                )
    return opened
