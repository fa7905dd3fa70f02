"""A file, or a folder of files, as named arrays."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from twinlens.errors import InputError, first_line, listing
from twinlens.lens.sources.arrays import UNNAMED, Identified, to_numpy
from twinlens.lens.sources.files import formats
from twinlens.lens.sources.files.delimited import read_delimited
from twinlens.lens.sources.files.dialect import Saved
from twinlens.lens.sources.files.formats import Named
from twinlens.lens.sources.files.ids import as_index
from twinlens.lens.sources.patterns import natural
from twinlens.support.files import unreadable

_BINARY: dict[str, Callable[[Path], Named]] = {
    ".npy": formats.read_npy,
    ".npz": formats.read_npz,
    ".safetensors": formats.read_safetensors,
    ".pt": formats.read_torch,
    ".pth": formats.read_torch,
    ".mat": formats.read_matlab,
    ".h5": formats.read_hdf5,
    ".hdf5": formats.read_hdf5,
    ".parquet": formats.read_parquet,
}
_TEXT = (".csv", ".tsv", ".txt", ".dat", ".gz")


def read_saved(path: Path, saved: Saved) -> Named:
    if not path.is_dir():
        return _read_file(path, saved)
    if (path / "config.json").exists():
        raise InputError(f"{path} looks like a Hugging Face model. Write it as hf:{path}.")
    if (path / "run.json").exists():
        raise InputError(f"{path} holds results. Name a study's model as run:{path}/MODEL.")
    named: Named = {}
    for file in sorted(path.iterdir(), key=lambda file: natural(file.name)):
        if file.suffix.lower() in (*_BINARY, *_TEXT) and not file.name.startswith((".", "~$")):
            arrays, stem = _read_file(file, saved), stem_of(file)
            for key, array in arrays.items():
                if (name := stem if len(arrays) == 1 else f"{stem}/{key}") in named:
                    raise InputError(f"Two files in {path} are both called {name}. Remove one.")
                named[name] = array
    if not named:
        raise InputError(f"{path} has no files of arrays. These are read: {_endings()}.")
    return named


def stem_of(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _endings() -> str:
    return listing([*_BINARY, *_TEXT], most=20)


def _read_file(path: Path, saved: Saved) -> Named:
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
    if suffix not in (*_BINARY, *_TEXT):
        raise InputError(f"Cannot tell the format of {path} from its name. Use {_endings()}.")
    try:
        named = (
            _BINARY[suffix](path) if suffix in _BINARY else {UNNAMED: read_delimited(path, saved)}
        )
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(
            f"{path} is cut or damaged ({first_line(error)}). Save it again."
        ) from None
    return _with_shared_ids(named, path)


def _with_shared_ids(named: Named, path: Path) -> Named:
    """An array called `id` or `ids` gives the ids of the other arrays' rows."""
    keys = [key for key in named if key.lower() in ("id", "ids")]
    if not keys or len(named) == 1:
        return named
    index = as_index(np.ravel(to_numpy(named.pop(keys[0]), f"{path}/{keys[0]}")))
    arrays = {name: to_numpy(array, f"{path}/{name}") for name, array in named.items()}
    if odd := [name for name, array in arrays.items() if array.shape[:1] != index.shape]:
        raise InputError(f"{path} has {len(index):,} ids, but {odd[0]} has another number of rows.")
    return {name: Identified(array, index) for name, array in arrays.items()}
