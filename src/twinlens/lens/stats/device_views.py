"""The views, for rows on a device. They are always in float64, and nothing is written in place."""

import numpy as np

from twinlens.lens.stats.devices import Array, Device, DeviceArray, to_host
from twinlens.lens.stats.moments import ONE, Frame, View

_COLUMNS_AT_ONCE = 4096


def augment(x: Array, shift: np.ndarray, device: Device) -> Array:
    """(x − shift, 1, ‖x − shift‖²) for each row."""
    features = _shifted(x, shift, device)
    return _followed_by(features, device.xp.linalg.vector_norm(features, axis=1) ** 2, device)


def project(view: View, z: Array, shift: np.ndarray, device: Device) -> tuple[Array, Frame]:
    """Rows in a view, given their columns. The layer must not be wide."""
    if view != "directions":
        return z, Frame(shift)
    xp, x = device.xp, z[:, :ONE] + device.put(shift)
    lengths = xp.linalg.vector_norm(x, axis=1)
    unit = x / xp.where(lengths > 0, lengths, xp.ones_like(lengths))[:, None]
    zeros = xp.astype(lengths == 0, xp.float64)
    return _followed_by(unit, zeros, device), Frame(np.zeros(len(shift)))


def gram(x: DeviceArray, shift: np.ndarray) -> np.ndarray:
    """The products of the shifted rows, with the shift itself as one more row."""
    device, total = x.device, 0
    with device.in_float64():
        for start in range(0, len(shift), _COLUMNS_AT_ONCE):
            columns = slice(start, min(start + _COLUMNS_AT_ONCE, len(shift)))
            rows = _shifted(x.values[:, columns], shift[columns], device)
            part = device.xp.concat([rows, device.put(shift[None, columns])], axis=0)
            total = total + part @ part.T
    return to_host(total)


def _shifted(x: Array, shift: np.ndarray, device: Device) -> Array:
    xp = device.xp
    if x.dtype != xp.float32:  # which is promoted as it is subtracted, with no copy
        x = xp.astype(x, xp.float64, copy=False)
    return x - device.put(shift)


def _followed_by(features: Array, extra: Array, device: Device) -> Array:
    last = extra[:, None]
    return device.xp.concat([features, device.xp.ones_like(last), last], axis=1)
