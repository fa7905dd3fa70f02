"""Opening a user's array where it lies, and pooling its rows there."""

import math
from typing import Any

import array_api_compat as compat
import numpy as np

from twinlens.lens.stats.devices import Array, Device, DeviceArray, device_of

_VALUES_AT_ONCE = 2**25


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
