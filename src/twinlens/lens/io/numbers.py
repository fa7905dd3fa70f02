"""NumPy, PyTorch and JAX arrays, data frames and lists, as arrays of real numbers."""

from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, listing
from twinlens.lens.stats.devices import to_host
from twinlens.support.extras import is_a


def to_numpy(value: Any, name: str) -> np.ndarray:
    """Any array-like, without copying where that can be avoided. It is never written to."""
    if hasattr(value, "toarray"):
        raise InputError(f"{name} is a sparse matrix. Convert it with .toarray().")
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked values. Fill them, or remove their rows.")
    if is_a(value, "jax.core", "Tracer"):
        raise InputError(f"{name} is being traced by JAX. Use score with differentiable=True.")
    try:
        return to_host(value)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Pool or pad them.") from None


def to_real(value: Any, name: str) -> np.ndarray:
    """An array of real numbers whose first axis is the rows."""
    if isinstance(value, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(value)
        numeric = pd.api.types.is_numeric_dtype
        if others := [column for column, kind in frame.dtypes.items() if not numeric(kind)]:
            raise InputError(
                f"{name} has columns that are not numbers: {listing(others)}. "
                "Drop them, or name them as id_column or ignore_column in twinlens.subject."
            )
        if not any(map(pd.api.types.is_complex_dtype, frame.dtypes)):
            value = frame.to_numpy(np.float64, na_value=np.nan)
    array = to_numpy(value, name)
    real = array.dtype.kind in "biuf" or np.can_cast(array.dtype, np.float32)
    if not real or array.ndim == 0:
        found = f"{array.dtype} values" if array.ndim else f"a {type(value).__name__}"
        raise InputError(f"{name} must be an array of real numbers, rows first; found {found}.")
    if len(array) < 2 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}. It needs 2 rows or more, and a feature.")
    return array
