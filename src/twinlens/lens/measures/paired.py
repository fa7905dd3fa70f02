"""Measures that take each feature of one layer for the same feature of the other.

They suit a model and its quantised or exported copy. Unlike CKA they do not forgive a rotation,
which the next layer would not forgive either.
"""

import math

import numpy as np

from twinlens.errors import Undefined
from twinlens.lens.declarations import Damage, Shortcuts
from twinlens.lens.measures.distances import Activations
from twinlens.lens.measures.registry import measure


def _ratio_of_lengths(means: np.ndarray) -> float:
    error, length = means
    if not length:
        raise Undefined("the first layer is all zeros")
    return math.sqrt(error / length)


@measure(
    needs="paired",
    range=(0, math.inf),
    direction="distance",
    source="twinlens",
    finish=_ratio_of_lengths,
    shortcuts=Shortcuts(
        damage=Damage(lambda terms: terms[:, 0], lambda error, means: math.sqrt(error / means[1]))
    ),
)
def relative_error(x: Activations, y: Activations) -> np.ndarray:
    """‖Y − X‖ / ‖X‖, over all the rows and features, with nothing centred or aligned."""
    gap = y - x
    return np.column_stack([np.vecdot(gap, gap), np.vecdot(x, x)])


@measure(
    needs="paired", range=(-1, 1), symmetric=True, invariant_to=("scaling",), source="twinlens"
)
def cosine(x: Activations, y: Activations) -> np.ndarray:
    """The mean cosine of the angle between a row of X and the same row of Y.

    Two rows of zeros are alike, and one alone is at a right angle to anything.
    """
    first, second = (np.sqrt(np.vecdot(z, z)) for z in (x, y))
    both = first * second
    return np.asarray(np.divide(np.vecdot(x, y), both, out=1.0 * (first == second), where=both > 0))
