"""`link`: does one models × models matrix predict another?"""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import InputError, Undefined, listing
from twinlens.lens.io.numbers import to_real
from twinlens.lens.stats.mantel import FEWEST_MODELS, MOST_MODELS, Design, Link


def link(representational: Any, behavioural: Any, *, hold: Any = None, seed: int = 0) -> Link:
    """A Mantel test of whether similarity predicts behaviour: Spearman's correlation over pairs
    of models, with a p-value and an interval that allow for pairs sharing models.

    Data frames are matched by their labels, and anything else by position. Diagonals are ignored,
    and a matrix that is not symmetric is averaged with its transpose. A distance from
    `Comparison.matrix` is negated, so that a positive correlation means that models with similar
    representations behave alike. Negate a distance matrix of your own yourself.

    Args:
        hold: A covariate to hold fixed, such as width: a value for each model, in the first
            matrix's order or by name. Models are compared only with others of the same value.
        seed: For the permutations and the resampling.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> rng = np.random.default_rng(0)
        >>> inside = rng.random((6, 6))  # such as result.matrix("cka", "hidden.3")
        >>> outside = inside + rng.random((6, 6)) / 2  # such as result.matrix("same_prediction")
        >>> found = tl.link(inside, outside)
        >>> print(f"ρ = {found.correlation:.2f}, p = {found.p_value:.3f}")
        ρ = 0.93, p = 0.001
    """
    given = {"representational": representational, "behavioural": behavioural}
    frames = [matrix for matrix in given.values() if isinstance(matrix, pd.DataFrame)]
    names = frames[0].index if frames else None
    inside, outside = (
        _square(matrix, f"The {kind} matrix", names) for kind, matrix in given.items()
    )
    if inside.shape != outside.shape:
        raise InputError(
            f"The matrices cover {len(inside)} and {len(outside)} models. Give both the same ones."
        )
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number, at least 0; found {seed!r}.")
    levels = _levels(hold, pd.RangeIndex(len(inside)) if names is None else names)
    try:
        return Design(levels, seed).link(inside, outside)
    except Undefined as reason:
        raise Undefined(f"The correlation is undefined: {reason}.") from None


def _square(matrix: Any, title: str, names: "pd.Index[Any] | None") -> np.ndarray:
    marked = isinstance(matrix, pd.DataFrame) and matrix.attrs.get("distance", False)
    if isinstance(matrix, pd.DataFrame) and names is not None:
        if matrix.columns.equals(pd.RangeIndex(len(matrix))):
            matrix = matrix.set_axis(matrix.index, axis="columns")
        for labels in (matrix.index, matrix.columns):
            if odd := [
                *labels.symmetric_difference(names, sort=False),
                *labels[labels.duplicated()],
            ]:
                raise InputError(
                    f"Both matrices must have the same models on both axes, each once; these are "
                    f"missing or repeated: {listing(odd)}. Select the shared ones with .loc."
                )
        matrix = matrix.loc[names, names]
    values = to_real(matrix, title).astype(np.float64)
    if values.shape != (len(values),) * 2 or not FEWEST_MODELS <= len(values) <= MOST_MODELS:
        raise InputError(
            f"{title} has shape {values.shape}. Give a models × models matrix of "
            f"{FEWEST_MODELS} to {MOST_MODELS} models."
        )
    # Pandas keeps the mark through arithmetic, and `-d` or `1 - d` is no longer a distance.
    distance = marked and not np.nan_to_num(np.diag(values)).any() and not (values < 0).any()
    np.fill_diagonal(values, 0)
    if len(bad := np.argwhere(~np.isfinite(values))):
        a, b = bad[0] if names is None else names[bad[0]]
        raise InputError(f"{title} has no score for {a} and {b}. Score them, or leave one out.")
    return np.asarray((values + values.T) / (-2 if distance else 2))


def _levels(hold: Any, names: "pd.Index[Any]") -> np.ndarray:
    if hold is None:
        return np.zeros(len(names), np.int64)
    by_name = isinstance(hold, Mapping)
    if isinstance(hold, pd.Series):  # unless only one of the two has names
        by_name = pd.api.types.is_integer_dtype(hold.index) == pd.api.types.is_integer_dtype(names)
    listed = [hold.get(name) for name in names] if by_name else hold
    values = pd.Series(list(listed) if pd.api.types.is_list_like(listed) else [listed])
    if len(values) != len(names) or values.isna().any():
        raise InputError(
            f"hold needs a value for each of the {len(names)} models, in order or by name."
        )
    if values.is_unique:
        raise InputError(
            "Every model has its own value of hold, so none can be compared with another. "
            "Round the values into a few groups."
        )
    return np.asarray(pd.factorize(values)[0])
