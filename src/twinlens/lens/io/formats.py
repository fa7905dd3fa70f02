"""A file, or a folder of files, as named arrays."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from twinlens.errors import InputError, first_line, listing
from twinlens.lens.components import LOGITS, UNNAMED
from twinlens.lens.io import binary_readers
from twinlens.lens.io.binary_readers import FileOptions, Named
from twinlens.lens.io.captured import SCORED
from twinlens.lens.io.columns import read_predictions
from twinlens.lens.io.delimited import read_delimited
from twinlens.lens.io.features import Table
from twinlens.lens.io.ids import as_index, ids_among
from twinlens.lens.io.numbers import to_numpy
from twinlens.lens.io.parquet import read_parquet
from twinlens.lens.notes import Notes
from twinlens.support import manifest
from twinlens.support.files import unreadable
from twinlens.support.patterns import natural

FORMATS: dict[str, Callable[[Path, FileOptions], Named]] = {
    ".npy": binary_readers.read_npy,
    ".npz": binary_readers.read_npz,
    ".safetensors": binary_readers.read_safetensors,
    ".pt": binary_readers.read_torch,
    ".pth": binary_readers.read_torch,
    ".mat": binary_readers.read_matlab,
    ".h5": binary_readers.read_hdf5,
    ".hdf5": binary_readers.read_hdf5,
    ".parquet": read_parquet,
    **dict.fromkeys((".csv", ".tsv", ".txt", ".dat", ".vec", ".gz"), read_delimited),
}


def read_saved(path: Path, options: FileOptions) -> Named:
    if not path.is_dir():
        return _read_file(path, options)
    if (path / "config.json").exists():
        raise InputError(f"{path} looks like a Hugging Face model. Write it as hf:{path}.")
    if (path / manifest.NAME).exists():
        raise InputError(f"{path} holds results. Name a study's model as run:{path}/MODEL.")
    named: Named = {}
    for file in sorted(path.iterdir(), key=lambda file: natural(file.name)):
        if file.name.startswith((".", "~$")):
            continue
        if file.suffix.lower() in FORMATS:
            stem = stem_of(file)
            own = replace(options, predictions=options.predictions and stem == LOGITS)
            arrays = _read_file(file, own)
            for key, array in arrays.items():
                if (name := stem if len(arrays) == 1 else f"{stem}/{key}") in named:
                    raise InputError(f"Two files in {path} are both called {name}. Remove one.")
                named[name] = array
        else:
            options.notes.left_out[file.name] = file.name
    if not named:
        raise InputError(f"{path} has no files of arrays. These are read: {', '.join(FORMATS)}.")
    return named


def stem_of(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _read_file(path: Path, options: FileOptions) -> Named:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            empty = not file.read(1)
    except OSError as error:
        raise unreadable(path, error) from None
    if empty:
        raise InputError(f"{path} is empty. Save it again.")
    if suffix in (".pkl", ".pickle", ".joblib"):
        raise InputError(f"{path} is a pickle, which could run code. Save it as .npz instead.")
    if suffix not in FORMATS:
        raise InputError(
            f"Cannot tell the format of {path} from its name. Use {', '.join(FORMATS)}."
        )
    if options.predictions and FORMATS[suffix] is read_delimited and suffix != ".gz":
        return {UNNAMED: read_predictions(path, options.saved)}
    try:
        named = FORMATS[suffix](path, options)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(
            f"{path} is cut or damaged ({first_line(error)}). Save it again."
        ) from None
    return _arrays_among(named, path, options)


def _arrays_among(named: Named, path: Path, options: FileOptions) -> Named:
    """What can be scored."""
    if isinstance(named.get(UNNAMED), Table):
        return named
    arrays = {
        name: x if isinstance(x, binary_readers.Other) else to_numpy(x, f"{path}/{name}")
        for name, x in named.items()
    }
    key = ids_among(arrays, tables=options.tables)
    matrices = any(max(getattr(x, "shape", ())[1:], default=0) > 1 for x in arrays.values())
    for name, array in list(arrays.items()):
        outputs = name in (LOGITS, UNNAMED) and options.predictions and hasattr(array, "shape")
        kept = outputs or name in (key, SCORED)
        if not kept and (what := _why_left_out(array, beside_matrices=matrices)):
            del arrays[name]
            options.notes.left_out[name] = f"{name!r} ({what})"
            options.notes.beside[name] = array
    if stem_of(path).lower() in ("id", "ids") and isinstance(named.get(UNNAMED), np.ndarray):
        return named  # for the other files of its folder
    if not arrays.keys() - {key}:
        only = listing(options.notes.left_out.values())
        raise InputError(f"{path} holds no array of numbers, only {only}. Save plain matrices.")
    return with_ids(arrays, key, options.notes)


def with_ids(arrays: Named, key: str | None, notes: Notes) -> Named:
    """The other arrays, as tables whose index is the array called `key`."""
    if key is None:
        return arrays
    index = as_index(np.ravel(arrays[key]))
    notes.said.append(f"ids from {key!r}")
    return {
        name: replace(x, index=index) if isinstance(x, Table) else Table(x, index=index)
        for name, x in arrays.items()
        if name != key
    }


def _why_left_out(array: Any, *, beside_matrices: bool) -> str:
    if isinstance(array, binary_readers.Other):
        return array.what
    if array.dtype.kind in "OUSMm" or array.dtype.names:
        return "not numbers"
    if array.size <= 1:
        return "a single value"
    whole = array.size == len(array) and np.array_equal(array, np.round(array.astype(float)))
    return "labels or ids" if whole and beside_matrices else ""
