"""One reader for each binary format. None runs code from the file.

Each gives what the file holds by name: arrays, tables, or `Other` for what cannot be scored.
"""

import json
import math
import pickle
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.lib import format as npy

from twinlens.errors import InputError, listing
from twinlens.lens.components import UNNAMED
from twinlens.lens.io.dialect import TextOptions
from twinlens.lens.io.features import ColumnChoice
from twinlens.lens.io.ids import id_counts
from twinlens.lens.io.memmap import PIECE_BYTES, check_unpacked, mapped
from twinlens.lens.notes import Notes
from twinlens.support.extras import require, require_torch
from twinlens.support.patterns import natural

Named = dict[str, Any]


@dataclass(frozen=True)
class FileOptions:
    saved: TextOptions
    columns: ColumnChoice
    notes: Notes
    tables: bool = False
    """Whether it holds tables of pairs of items."""
    predictions: bool = False
    """Whether it holds a predicted class for each row."""


class Other(NamedTuple):
    """Something in a file that is no array of numbers, and is not opened."""

    what: str


_PICKLED = Other("Python objects, not opened since that could run code")
_MATLAB_NUMBERS = re.compile(r"double|single|logical|u?int\d+")
_LONGEST_NAME = 4096
_SAFETENSORS = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "bfloat16", "BOOL": "?"} | {
    f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def _in_order(named: Mapping[str, Any]) -> Named:
    """For formats that do not keep the order in which arrays were saved."""
    return {name: named[name] for name in sorted(named, key=natural)}


def read_npy(path: Path, options: FileOptions) -> Named:
    try:
        return {UNNAMED: np.load(path, mmap_mode="r", allow_pickle=False)}
    except ValueError as error:
        if re.search("Python objects|pickle", str(error)):
            return {UNNAMED: _PICKLED}
        raise


def read_npz(path: Path, options: FileOptions) -> Named:
    with zipfile.ZipFile(path) as archive:
        if {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
            raise InputError(f"{path} holds a SciPy sparse matrix. Save its .toarray().")
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        return {name.removesuffix(".npy"): _unpacked(archive, name) for name in archive.namelist()}


def _unpacked(archive: zipfile.ZipFile, name: str) -> Any:
    """Mapped from a file with no name, which the system removes however the process ends."""
    with archive.open(name) as member, tempfile.TemporaryFile() as file:
        if member.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            return Other("not a NumPy array")
        member.seek(0)
        first_version = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(member)
        if dtype.hasobject:
            return _PICKLED
        if not math.prod(shape) * dtype.itemsize:
            return np.empty(shape, dtype)
        shutil.copyfileobj(member, file, 2**20)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape, order="F" if by_columns else "C")


def read_safetensors(path: Path, options: FileOptions) -> Named:
    return mapped_safetensors(path)


def mapped_safetensors(path: Path) -> Named:
    import ml_dtypes  # noqa: F401 - teaches NumPy the name bfloat16
    import safetensors

    with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:  # which checks it
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    if others := {entry["dtype"] for entry in header.values()} - _SAFETENSORS.keys():
        raise InputError(f"{path} holds {listing(others)} values. Save them as float32.")
    data = np.memmap(path, np.uint8, "r")[8 + size :]
    return _in_order(
        {
            name: data[slice(*entry["data_offsets"])]
            .view(_SAFETENSORS[entry["dtype"]])
            .reshape(entry["shape"])
            for name, entry in header.items()
        }
    )


def read_torch(path: Path, options: FileOptions) -> Named:
    torch, zipped = require_torch(path), zipfile.is_zipfile(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            unpacked, zipped = sum(member.file_size for member in members), False
            check_unpacked(path, unpacked, psutil.virtual_memory().available)
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        return {UNNAMED: _PICKLED}

    def flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
            # As transformers returns them, or of different widths, they can only be layers.
            layers = isinstance(value, tuple) and name.endswith("hidden_states")
            widths = {each.shape[1:][-1:] for each in value if torch.is_tensor(each)}
            if len(value) > 1 and len(widths) == 1 and not layers:
                raise InputError(
                    f"{path} holds a list of {len(value):,} tensors, which may be layers, batches "
                    "or examples. Name them in a dictionary, or join them into one tensor."
                )
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from flattened(inner, f"{name}.{key}" if name else str(key))
        else:
            yield name or UNNAMED, value

    return dict(flattened(loaded, ""))


def read_hdf5(path: Path, options: FileOptions, *, matlab: bool = False) -> Named:
    h5py = require("h5py", "formats", path)
    named: Named = {}

    def take(name: str, item: Any) -> None:  # visits no links, so no other file
        if name.startswith("#"):
            return
        kind = np.bytes_(item.attrs.get("MATLAB_class", b"double")).decode()
        if matlab and "MATLAB_sparse" in item.attrs:
            raise InputError(f"In {path}, {name} is sparse. Save full({name}).")
        if matlab and (not _MATLAB_NUMBERS.fullmatch(kind) or "MATLAB_empty" in item.attrs):
            named[name] = Other(f"a MATLAB {kind}")
        if not isinstance(item, h5py.Dataset) or (name in named and kind not in ("char", "cell")):
            return
        if item.external or item.is_virtual:
            raise InputError(f"In {path}, {name} is stored in another file. Copy it into this one.")
        check_unpacked(path, item.nbytes + sum(getattr(x, "nbytes", 0) for x in named.values()))
        if name in named:
            texts = _matlab_texts(item) if item.ndim == 2 else []
            named[name] = np.array(texts) if len(texts) > 1 else named[name]
            return
        if not item.shape or not item.size or item.dtype.hasobject:
            named[name] = np.asarray(item[()])
            return
        step = max(1, PIECE_BYTES * len(item) // item.nbytes)
        array = mapped((item[start : start + step] for start in range(0, len(item), step)), path)
        named[name] = array.T if matlab else array

    with h5py.File(path, "r") as file:
        file.visititems(take)
    return _in_order(named)


def _matlab_texts(item: Any) -> list[str]:
    """The rows of a v7.3 matrix of characters, or a cell array's texts if it has nothing else."""
    if not item.dtype.hasobject:
        return ["".join(map(chr, row)) for row in item[()].T]
    cells = [item.file[reference] for reference in item[()].ravel()]
    for each in cells:
        is_text = each.attrs.get("MATLAB_class") == b"char"
        if not is_text or each.size > _LONGEST_NAME or each.external or each.is_virtual:
            return []
    return ["".join(map(chr, each[()].ravel())) for each in cells]


def read_matlab(path: Path, options: FileOptions) -> Named:
    import scipy.io

    file: Any
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:  # v7.3, which is HDF5 by columns
            named = _as_vectors(read_hdf5(path, options, matlab=True))
            outer = {name: x for name, x in named.items() if "/" not in name}
            matrices = any(getattr(x, "ndim", 0) > 1 for x in outer.values())
            return outer if matrices else named  # a struct's fields, only if there is nothing else
        listed = scipy.io.whosmat(file)
        wanted = {
            name: shape
            for name, shape, kind in listed
            if _MATLAB_NUMBERS.fullmatch(kind) or kind == "sparse" or name.lower() in ("id", "ids")
        }
        counts = id_counts(wanted.values(), tables=options.tables) - {0, 1}
        wanted |= {
            name: shape
            for name, shape, kind in listed
            if kind in ("char", "cell") and math.prod(shape) in counts
        }
        size = sum(8 * math.prod(shape) for shape in wanted.values())
        check_unpacked(path, size, psutil.virtual_memory().available)
        loaded: Named = dict(scipy.io.loadmat(file, variable_names=list(wanted)))
    for name, _, kind in listed:
        if name not in wanted:
            loaded[name] = Other(f"a MATLAB {kind}")
        elif kind == "cell":
            cells = loaded[name].ravel()
            texts = np.array([str(each.item()) for each in cells if np.size(each) == 1])
            loaded[name] = texts if len(texts) == len(cells) else Other("a MATLAB cell")
    return _as_vectors({name: loaded[name] for name, _, _ in listed})


def _as_vectors(named: Named) -> Named:
    """MATLAB has no arrays of one axis, so its 1 × n stands for one."""
    return {
        name: x[0] if getattr(x, "ndim", 0) == 2 and x.shape[0] == 1 else x
        for name, x in named.items()
    }
