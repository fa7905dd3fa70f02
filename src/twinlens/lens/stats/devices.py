"""Where arrays lie, on the host or an accelerator, and how values get there and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat
import numpy as np

Array = Any
"""An array of any library that follows the array API."""


@dataclass(frozen=True)
class Device:
    """One library's arrays in one place, where sums can be taken in float64."""

    xp: Any
    place: Any

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        """All work on the device goes inside this, or JAX would quietly round it to float32.

        It lasts for the block and holds for this thread alone. PyTorch needs nothing, since
        neither TF32 nor autocast touches float64.
        """
        if not compat.is_jax_namespace(self.xp):
            yield
            return
        import jax

        with (
            jax.enable_x64(True),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield

    def put(self, values: np.ndarray) -> Array:
        with self.in_float64():
            return self.xp.asarray(np.array(values), device=self.place)

    def take(self, x: Array, rows: np.ndarray) -> Array:
        with self.in_float64():
            return self.xp.take(x, self.put(rows.astype(np.int64, copy=False)), axis=0)


HOST = Device(np, "cpu")


def is_beyond_numpy(value: Any) -> bool:
    """Whether it is an array of some other library, which refuses to be read as NumPy's."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return False
    if not compat.is_array_api_obj(value) or compat.is_jax_array(value):
        return False
    try:
        np.asarray(value[(slice(0, 0),) * value.ndim])
    except (RuntimeError, TypeError):
        return True
    return False


def to_host(value: Any) -> np.ndarray:
    """Everything that leaves a device passes through here. It copies only if it must."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if compat.is_torch_array(value):
        value = value.detach().cpu()
        exotic = value.is_floating_point() and value.element_size() < 4
        return np.asarray((value.float() if exotic else value).numpy(force=True))
    return np.from_dlpack(value, device="cpu") if is_beyond_numpy(value) else np.asarray(value)
