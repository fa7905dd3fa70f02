"""Arrays and files as subjects, with the rows that they share."""

from collections import defaultdict
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

from twinlens.errors import InputError, unknown
from twinlens.lens.notes import Notes
from twinlens.lens.sources.alignment import align
from twinlens.lens.sources.arrays import UNNAMED, Arrays, Captured
from twinlens.lens.sources.classes import match_classes
from twinlens.lens.sources.features import ColumnChoice
from twinlens.lens.sources.files.dialect import Saved
from twinlens.lens.sources.files.formats import FileOptions
from twinlens.lens.sources.files.saved import read_saved
from twinlens.lens.sources.patterns import natural, select
from twinlens.lens.sources.source import Shared, Source
from twinlens.lens.subjects import LOGITS, Opened


def open_arrays(sources: Mapping[str, Source], shared: Shared, as_outputs: bool) -> Opened:
    """With `as_outputs`, a subject that is a single array is taken to be its output scores."""
    if shared.inputs is not None or shared.drop_first:
        raise InputError("These subjects are arrays, so inputs and drop_first do not apply.")
    arrays = {}
    for name, source in sources.items():
        if source.forward or source.mask or source.tokenizer:
            raise InputError(f"{name} is not a model, so forward, mask and tokenizer do not apply.")
        value, notes = source.value, Notes()
        if isinstance(value, str | PathLike):
            saved = source.saved or Saved()
            saved = replace(saved, encoding=saved.encoding or shared.encoding)
            options = FileOptions(saved, source.columns or ColumnChoice(), notes)
            value = read_saved(Path(value).expanduser(), options)
        named = value if isinstance(value, Mapping) else {UNNAMED: value}
        if as_outputs and list(named) == [UNNAMED]:
            named = {LOGITS: named[UNNAMED]}
        elif source.layers is not None:
            kept = {*select(map(str, named), source.layers, name), LOGITS}
            named = copy(named) if isinstance(named, Captured) else dict(named)
            for key in [key for key in named if str(key) not in kept]:
                del named[key]
        arrays[name] = Arrays(name, named, source, notes)
    _check_column_names(sources, arrays)
    match_classes(arrays, labelled=shared.labels is not None)
    inputs, warnings = align(arrays, shared)
    return Opened(arrays, inputs, warnings=warnings)


def _check_column_names(sources: Mapping[str, Source], arrays: Mapping[str, Arrays]) -> None:
    """The command names columns for all its files at once, so one of them having it will do."""
    known: dict[str, set[str]] = defaultdict(set)
    for name, source in sources.items():
        for column in source.columns.names if source.columns else ():
            known[column] |= arrays[name].column_names
    for column, names in known.items():
        if column not in names:
            raise unknown("column", column, sorted(names, key=natural))
