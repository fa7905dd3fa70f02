"""Opening a user's array where it lies, and pooling its rows there."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import array_api_compat as compat
import numpy as np

from twinlens.lens.stats.devices import Array, Device, is_beyond_numpy, to_host
from twinlens.support.extras import is_a

_VALUES_AT_ONCE = 2**25


PLATFORMS = ("cuda", "gpu")
"""Where PyTorch and JAX have true float64, as Apple's MPS and TPUs do not. Their arrays in the
host's memory are left to NumPy, which reads them without a copy."""

_TORCH_TYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64"),
)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array that stays on its device. Indexing it copies just that part, and gives NumPy's."""

    values: Array
    device: Device

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """That of the copies."""
        return self[:0].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        """Rows by a number, a slice, numbers or a mask; or a tuple of numbers and slices."""
        if isinstance(index, np.ndarray):
            rows = np.flatnonzero(index) if index.dtype == bool else index
            return to_host(self.device.take(self.values, rows))
        with self.device.in_float64():
            return to_host(self.values[index if isinstance(index, tuple) else (index, ...)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_host(self.values), dtype, copy=copy)


def device_of(value: Any) -> Device | None:
    """None for whatever is better copied to the host, or must be."""
    if compat.is_torch_array(value):
        import torch

        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
        usual = value.layout == torch.strided and str(value.dtype)[len("torch.") :] in _TORCH_TYPES
        suits = plain and usual and value.device.type in PLATFORMS
    elif is_a(value, "jax.core", "Tracer"):
        suits = False
    elif is_a(value, "jax", "Array"):
        place, *others = value.devices()
        suits = place.platform in PLATFORMS and not others and _is_real(value)
    elif is_beyond_numpy(value):
        info = compat.array_namespace(value).__array_namespace_info__()
        suits = "float64" in info.dtypes(device=compat.device(value)) and _is_real(value)
    else:
        suits = False
    return Device(compat.array_namespace(value), compat.device(value)) if suits else None


def _is_real(x: Array) -> bool:
    return bool(compat.array_namespace(x).isdtype(x.dtype, ("bool", "integral", "real floating")))


def left_on_device(value: Any) -> DeviceArray | None:
    """None if it is for the host to read, or to refuse."""
    if (device := device_of(value)) is None:
        return None
    if value.ndim < 2 or value.shape[0] < 2 or 0 in value.shape:
        return None
    return DeviceArray(value.detach() if compat.is_torch_array(value) else value, device)


def with_features_at(array: DeviceArray, axis: int | None) -> DeviceArray:
    """As `pooling.with_features_at`."""
    if axis is None or array.ndim < 3:
        return array
    axis = np.lib.array_utils.normalize_axis_index(axis, array.ndim)
    with array.device.in_float64():
        moved = array.device.xp.moveaxis(array.values, axis, -1 if array.ndim == 3 else 1)
    return DeviceArray(moved, array.device)


def pooled_rows(array: DeviceArray, rows: np.ndarray, pool: str, mask: np.ndarray | None) -> Array:
    """These examples as `pooling.to_rows` gives them. Flattening takes no `mask`."""
    device, xp = array.device, array.device.xp
    with device.in_float64():
        if array.ndim == 2 or pool == "flatten":
            return xp.reshape(device.take(array.values, rows), (len(rows), -1))
        step = max(1, _VALUES_AT_ONCE // math.prod(array.shape[1:]))
        pieces = []
        for some in np.split(rows, range(step, len(rows), step)):
            x = device.take(array.values, some)
            if x.ndim > 3:
                x = xp.permute_dims(xp.reshape(x, (*x.shape[:2], -1)), (0, 2, 1))
            real = np.ones(x.shape[:2], bool) if mask is None else mask[some]
            pieces.append(_pooled(x, pool, real, device))
        return xp.concat(pieces, axis=0)


def _pooled(x: Array, pool: str, real: np.ndarray, device: Device) -> Array:
    xp, (examples, positions, width) = device.xp, x.shape
    if pool == "mean":
        x = xp.astype(x, xp.float64, copy=False)
        if not real.all():  # padding may hold NaN, so it cannot just be multiplied by 0
            x = xp.where(device.put(real[:, :, None]), x, device.put(np.zeros(1)))
        return xp.sum(x, axis=1) / device.put(real.sum(axis=1, keepdims=True, dtype=np.float64))
    first = real.argmax(axis=1)
    last = positions - 1 - real[:, ::-1].argmax(axis=1)
    places = np.arange(examples) * positions + (first if pool == "first" else last)
    return device.take(xp.reshape(x, (-1, width)), places)
