"""Arrays and files as subjects, with the rows that they share."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.backends.arrays import Arrays
from twinlens.lens.backends.padding import take_padding_mask
from twinlens.lens.classes import match_classes
from twinlens.lens.components import LOGITS, UNNAMED
from twinlens.lens.io.binary_readers import FileOptions
from twinlens.lens.io.captured import Captured, as_captured, take_scored
from twinlens.lens.io.dialect import TextOptions
from twinlens.lens.io.features import ALL, IDS, ColumnChoice
from twinlens.lens.io.formats import read_saved, stem_of, with_ids
from twinlens.lens.io.ids import ids_among
from twinlens.lens.notes import Notes
from twinlens.lens.source import Shared, Source
from twinlens.lens.sources.alignment import align
from twinlens.lens.sources.properties import with_properties
from twinlens.lens.subjects import Opened, Subject
from twinlens.support.patterns import natural, select

_PART = re.compile(r"(?i)(.*[\W_])?(batch|shard|part|chunk|rank)[\W_]?\d+([\W_].*)?")
_WEIGHT = re.compile(r"(.*[./_])?(weight|bias|kernel)(_[ih]h(_l\d+)?(_reverse)?)?")


def open_arrays(sources: Mapping[str, Source], shared: Shared, split: str = "") -> Opened:
    """With a `split`, each subject holds arrays for several sets of inputs, and that is one."""
    arrays = {}
    for name, source in sources.items():
        for_a_model = source.forward or source.mask or source.tokenizer or source.prefix
        if for_a_model or shared.drop_first or (shared.inputs is not None and not split):
            raise InputError(
                f"{name} is not a model, so inputs, drop_first, forward, mask, tokenizer and "
                "prefix do not apply."
            )
        value, notes = _of_set(source.value, split, name) if split else source.value, Notes()
        from_file = isinstance(value, str | PathLike)
        if from_file:
            saved = replace(source.saved or TextOptions(), encoding=source.encoding)
            choice, classes = source.columns or ColumnChoice(), source.outputs == "classes"
            options = FileOptions(saved, choice, notes, bool(source.kind), classes)
            value = read_saved(Path(value).expanduser(), options)
        named = as_captured(value) if isinstance(value, Mapping) else {UNNAMED: value}
        mask = scored = None
        if not isinstance(named, Captured):
            named = {str(key): x for key, x in named.items()}
            _refuse_weights(named, name)
            scored = take_scored(named, name, notes)
            named = with_ids(named, ids_among(named, tables=bool(source.kind)), notes)
            mask = take_padding_mask(named, name, notes)
            if source.layers is None and len(named) > 1 and all(map(_PART.fullmatch, named)):
                raise InputError(
                    f"{name} holds {listing(named, 3)}, which look like parts of one layer. Join "
                    "them into one array; or if they are layers, pass --layers '*'."
                )
        if source.outputs and list(named) == [UNNAMED]:
            named = {LOGITS: named[UNNAMED]}
        elif source.layers is not None:
            kept = {*select(map(str, named), source.layers, name), LOGITS}
            for key in [key for key in named if str(key) not in kept]:
                del named[key]
        arrays[name] = Arrays(name, named, source, notes, mask, scored, from_file=from_file)
    _check_column_names(sources, arrays)
    match_classes(arrays, labelled=shared.labels is not None)
    inputs = align(arrays, shared)
    subjects = {name: Subject.of(each, each.notes) for name, each in arrays.items()}
    apart = any(each.captured._first_predictions_apart for each in arrays.values())
    opened = Opened(subjects, inputs, first_predictions_apart=apart and shared.drop_first is None)
    examples = next(iter(arrays.values())).captured.groups
    if shared.by and examples is not None:
        shared = replace(shared, by={n: _for_each_row(x, examples) for n, x in shared.by.items()})
    return with_properties(opened, shared, lambda _: inputs.columns, partial(_left_out, arrays))


def _for_each_row(given: Any, examples: np.ndarray) -> Any:
    """Captured tokens know their examples, so they can take a value for each of those."""
    if pd.api.types.is_list_like(given) and np.shape(given) == (examples.max() + 1,):
        return pd.Series(given).iloc[examples].reset_index(drop=True)
    return given


def _left_out(arrays: Mapping[str, Arrays]) -> dict[str, Any]:
    """The columns beside the features, of the subjects whose rows kept their order."""
    found: dict[str, Any] = {}
    for each in arrays.values():
        ids = next(iter(each.indexes.values()), None)
        for name, cells in () if each.orders else each.notes.beside.items():
            if np.size(cells) == len(next(iter(each.arrays.values()))):
                found.setdefault(name, pd.Series(np.ravel(cells), ids))
    return found


def _refuse_weights(named: Mapping[Any, Any], name: str) -> None:
    """A `state_dict`, alone or in a checkpoint. Activations may have one vector called `weight`."""
    for inner in named.values():
        if isinstance(inner, Mapping):
            _refuse_weights(inner, name)
    weights = [key for key in map(str, named) if _WEIGHT.fullmatch(key)]
    if len(weights) > 1 or (weights and (len(named) == 1 or "." in weights[0])):
        raise InputError(
            f"{name} holds a model's weights, such as {weights[0]!r}, and not its activations. "
            "Build the model, call its load_state_dict, and pass the model with inputs. For a "
            "Hugging Face model, write hf:FOLDER."
        )


def _of_set(value: Any, split: str, name: str) -> Any:
    """From a mapping by set, or a folder with a file or a folder for each."""
    if isinstance(value, str | PathLike) and (folder := Path(value).expanduser()).is_dir():
        found = [path for path in folder.iterdir() if split in (path.name, stem_of(path))]
        if len(found) != 1:
            raise InputError(
                f"{folder} must hold one file or folder called {split}. Add or remove."
            )
        return found[0]
    if not isinstance(value, Mapping) or split not in value:
        raise InputError(
            f"{name} is saved activations, and has none for this set. Give it as "
            f"{{{split!r}: arrays, ...}}, or as a folder with a file for each set."
        )
    return value[split]


def _check_column_names(sources: Mapping[str, Source], arrays: Mapping[str, Arrays]) -> None:
    """The command names columns for all its files at once, so one of them having it will do."""
    known: dict[str, set[str]] = defaultdict(set)
    for name, source in sources.items():
        for column in source.columns.names if source.columns else ():
            known[column] |= arrays[name].column_names
    for column, names in known.items():
        if column not in (ALL, IDS) and column not in names:
            raise unknown("column", column, sorted(names, key=natural))
