"""Arrays that lie on an accelerator: which those are, and how values get there and back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import array_api_compat as compat
import numpy as np

from twinlens.errors import Failure
from twinlens.support.extras import is_a

Array = Any
"""An array of any library that follows the array API."""

PLATFORMS = ("cuda", "gpu")
"""Where PyTorch and JAX have true float64, as Apple's MPS and TPUs do not. Their arrays in the
host's memory are left to NumPy, which reads them without a copy."""

_TORCH_TYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64"),
)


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
    elif _is_beyond_numpy(value):
        info = compat.array_namespace(value).__array_namespace_info__()
        suits = "float64" in info.dtypes(device=compat.device(value)) and _is_real(value)
    else:
        suits = False
    return Device(compat.array_namespace(value), compat.device(value)) if suits else None


def _is_real(x: Array) -> bool:
    return bool(compat.array_namespace(x).isdtype(x.dtype, ("bool", "integral", "real floating")))


def _is_beyond_numpy(value: Any) -> bool:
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
    return np.from_dlpack(value, device="cpu") if _is_beyond_numpy(value) else np.asarray(value)


def is_out_of_memory(error: Exception) -> bool:
    """JAX has no class of error for it, and nor has PyTorch on the host."""
    said = "RESOURCE_EXHAUSTED" in str(error) or "DefaultCPUAllocator" in str(error)
    own_class = isinstance(error, MemoryError) or is_a(error, "torch", "OutOfMemoryError")
    return own_class or (isinstance(error, RuntimeError) and said)


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(
            "The memory ran out. Set a budget that the machine can give, as with --memory 2GB "
            "(memory=); or choose fewer layers, smaller batches or shorter inputs."
        ) from error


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
