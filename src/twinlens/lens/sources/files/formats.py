"""One reader for each binary format. Each gives named arrays, and none runs code from the file."""

import json
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from twinlens.errors import InputError, listing
from twinlens.lens.sources.arrays import UNNAMED
from twinlens.lens.sources.files.ids import names_an_id, with_ids
from twinlens.lens.sources.files.memmap import PIECE_BYTES, check_unpacked, mapped
from twinlens.lens.sources.patterns import natural
from twinlens.support.extras import require, require_torch

Named = dict[str, Any]

_SAFETENSORS = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "bfloat16", "BOOL": "?"} | {
    f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def _in_order(named: Mapping[str, Any]) -> Named:
    """For formats that do not keep the order in which arrays were saved."""
    return {name: named[name] for name in sorted(named, key=natural)}


def _pickled(path: Path) -> InputError:
    return InputError(
        f"{path} holds Python objects, and opening those could run code, so it was refused. "
        "Save only arrays or tensors of numbers."
    )


def _array_header(file: Any, path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0
        if version == (1, 0)
        else np.lib.format.read_array_header_2_0
    )
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise _pickled(path)
    return shape, fortran, dtype


def read_npy(path: Path) -> Named:
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            raise _pickled(path)
        file.seek(0)
        _array_header(file, path)
    return {UNNAMED: np.load(path, mmap_mode="r", allow_pickle=False)}


def read_npz(path: Path) -> Named:
    named = {}
    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                shape, fortran, dtype = _array_header(file, path)
                pieces = iter(lambda: file.read(PIECE_BYTES), b"")
                flat = mapped((np.frombuffer(piece, np.uint8) for piece in pieces), path)
            array = flat.view(dtype).reshape(shape, order="F" if fortran else "C")
            named[member.filename.removesuffix(".npy")] = array
    return named


def read_safetensors(path: Path) -> Named:
    import ml_dtypes  # noqa: F401 - teaches NumPy the name bfloat16
    import safetensors

    with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:  # which checks it
        (size,) = struct.unpack("<Q", file.read(8))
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


def read_torch(path: Path) -> Named:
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
        raise _pickled(path) from None

    def flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple) and any(map(torch.is_tensor, value)):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from flattened(inner, f"{name}.{key}" if name else str(key))
        else:
            yield name or UNNAMED, value

    return dict(flattened(loaded, ""))


def read_hdf5(path: Path, *, transposed: bool = False) -> Named:
    h5py = require("h5py", "formats", path)
    named: Named = {}

    def take(name: str, item: Any) -> None:  # visits no links, so no other file
        if not isinstance(item, h5py.Dataset) or name.startswith("#"):
            return
        if item.external or item.is_virtual:
            raise InputError(f"In {path}, {name} is stored in another file. Copy it into this one.")
        check_unpacked(path, item.nbytes + sum(array.nbytes for array in named.values()))
        if not item.shape or not item.size or item.dtype.hasobject:
            named[name] = np.asarray(item[()])
            return
        step = max(1, PIECE_BYTES * len(item) // item.nbytes)
        array = mapped((item[start : start + step] for start in range(0, len(item), step)), path)
        named[name] = array.T if transposed else array

    with h5py.File(path, "r") as file:
        file.visititems(take)
    return _in_order(named)


def read_matlab(path: Path) -> Named:
    import scipy.io

    file: Any
    with path.open("rb") as file:
        if scipy.io.matlab.matfile_version(file)[0] == 2:  # v7.3, which is HDF5 by columns
            return _as_vectors(read_hdf5(path, transposed=True))
        listed = scipy.io.whosmat(file)
        if nested := [name for name, _, kind in listed if kind in ("cell", "struct", "object")]:
            raise InputError(f"In {path}, {listing(nested)} is not a matrix. Save plain matrices.")
        size = sum(8 * math.prod(shape) for _, shape, _ in listed)
        check_unpacked(path, size, psutil.virtual_memory().available)
        loaded: Named = dict(scipy.io.loadmat(file))
    return _as_vectors({name: loaded[name] for name, _, _ in listed})


def _as_vectors(named: Named) -> Named:
    """MATLAB has no arrays of one axis, so its 1 × n stands for one."""
    return {name: x[0] if x.ndim == 2 and x.shape[0] == 1 else x for name, x in named.items()}


def read_parquet(path: Path) -> Named:
    arrow, parquet = (require(name, "formats", path) for name in ("pyarrow", "pyarrow.parquet"))

    def numeric(kind: Any) -> bool:
        kind = kind.value_type if hasattr(kind, "value_field") else kind  # a list in each row
        return any(
            getattr(arrow.types, f"is_{k}")(kind) for k in ("floating", "integer", "boolean")
        )

    def block(column: Any) -> np.ndarray:
        if hasattr(column.type, "value_field"):
            if column.null_count or len(column.value_lengths().unique()) > 1:
                raise InputError(f"The lists in {path} differ in length. Pool or pad them.")
            return np.asarray(column.flatten().to_numpy(False), float).reshape(len(column), -1)
        return np.asarray(column.to_numpy(False), float)[:, None]

    with parquet.ParquetFile(path, arrow_extensions_enabled=False) as file:
        schema = file.schema_arrow
        text = [field.name for field in schema if not numeric(field.type)]
        ids = text + [name for name in schema.names[::-1] if names_an_id(name)]
        features = [name for name in schema.names if name not in ids]
        if len(text) > 1 or not features:
            raise InputError(
                f"In {path}, {listing(text or ids)} are not features. Keep one, as ids."
            )
        check_unpacked(path, 8 * file.metadata.num_rows * len(features))
        batches = file.iter_batches(4096, columns=features)
        values = mapped((np.hstack([block(c) for c in batch.columns]) for batch in batches), path)
        found = file.read(ids[:1]).column(0).to_pylist() if ids else None
    return {UNNAMED: with_ids(values, found)}
