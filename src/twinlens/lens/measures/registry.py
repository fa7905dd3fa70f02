"""How a measure is declared, and the list of the kinds that it can be of.

The command line's list, the table in the docs and the property tests are all made from the
declarations.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

from twinlens.errors import InputError, unknown
from twinlens.lens.components import Outputs
from twinlens.lens.declarations import Declarations, Direction, Invariance, Measure, Shortcuts
from twinlens.lens.engine.cka_scores import KERNELS
from twinlens.lens.engine.moment_sums import MOMENTS
from twinlens.lens.engine.outputs import OUTPUTS
from twinlens.lens.engine.paired import PAIRED
from twinlens.lens.engine.rows import ROWS
from twinlens.lens.measure_kind import Kind
from twinlens.lens.roles.attention import ATTENTION
from twinlens.lens.roles.fisher import GRADIENTS
from twinlens.lens.roles.stitching import SHARED_BASIS, STITCHING
from twinlens.lens.roles.stress import STRESS
from twinlens.lens.stats.moments import View

_COLLECTED = (KERNELS, MOMENTS, PAIRED, ROWS, OUTPUTS)
_OF_ROLE = (ATTENTION, GRADIENTS, STITCHING, SHARED_BASIS, STRESS)
KINDS: dict[str, Kind] = {kind.name: kind for kind in (*_COLLECTED, *_OF_ROLE)}

SHAPE: tuple[Invariance, ...] = ("permutation", "rotation", "scaling", "translation")
SPAN: tuple[Invariance, ...] = (*SHAPE, "linear")
RESERVED = ("labels", "measure", "sample", "seed", "differentiable", "blocks")
"""`twinlens.score` takes these itself, or the engine gives them."""

REGISTRY: dict[str, "Measure"] = {}


def measure(
    *,
    needs: str,
    name: str | None = None,
    range: tuple[float, float] = (-math.inf, math.inf),
    direction: Direction = "similarity",
    symmetric: bool = False,
    invariant_to: Sequence[Invariance] = (),
    source: str = "",
    grows: float = 0,
    views: Sequence[View] = ("geometry",),
    prepare: Callable[..., Any] | None = None,
    finish: Callable[..., float] | None = None,
    reads: Outputs = "scores",
    shortcuts: Shortcuts | None = None,
) -> Callable[[Callable[..., Any]], Measure]:
    """Declare a function as a measure. Its parameters with defaults become its options.

    Args:
        needs: What the function is given. With `"rows"`, two read-only float64 arrays of
            rows × features; it returns a number. With `"outputs"`, two arrays of rows × classes
            for some of the rows, and `labels` if it has that parameter; it returns one number for
            each row, and the score is their mean. The other kinds are for the built-in measures.
        name: What it is called; by default, the function's name.
        range: The least and greatest score.
        direction: `"similarity"` if higher means more alike, `"distance"` if lower does.
        symmetric: Whether swapping the two sides changes nothing. If not, both orders are scored.
        invariant_to: What can be done to one side without changing the score.
        source: Who defined it.
        grows: The score is proportional to the number of rows raised to this power.
        views: For `"moments"`, which of a layer's views the function reads.
        prepare: For `"rows"`, work that depends on one layer alone. It is done once for each
            layer, and the function is given its results in place of the arrays.
        finish: For `"outputs"`, lets the function return several numbers for each row, and turns
            their means into the score.
        reads: For `"outputs"`, what it needs of them: `"scores"` for each class, a regressor's
            `"values"`, or only the predicted `"classes"`, which it is given as one-hot scores.
        shortcuts: For the built-in measures.

    Example:
        >>> import numpy as np
        >>> import twinlens as tl
        >>> @tl.measure(needs="rows", symmetric=True, direction="distance", range=(0, 1))
        ... def sparsity_gap(x, y, *, above=0.0):
        ...     "The gap between the shares of active units."
        ...     return abs(np.mean(x > above) - np.mean(y > above))
        >>> x = np.random.default_rng(0).standard_normal((500, 8))
        >>> round(tl.score(x, x - 1, "sparsity_gap", above=0.5), 2)
        0.24
    """
    if needs not in KINDS:
        raise unknown("needs", needs, KINDS)
    if direction not in get_args(Direction):
        raise unknown("direction", direction, get_args(Direction))
    if reads not in get_args(Outputs):
        raise unknown("reads", reads, get_args(Outputs))
    if odd := [each for each in invariant_to if each not in get_args(Invariance)]:
        raise unknown("invariance", odd[0], get_args(Invariance))

    def declare(function: Callable[..., Any]) -> Measure:
        declared = Measure(
            function,
            name or function.__name__,
            KINDS[needs],
            range=range,
            direction=direction,
            symmetric=symmetric,
            invariant_to=tuple(invariant_to),
            source=source,
            grows=grows,
            views=tuple(views),
            prepare=prepare,
            finish=finish,
            reads=reads,
            shortcuts=shortcuts or Shortcuts(),
        )
        if not declared.name.isidentifier():
            raise InputError(f"{declared.name!r} cannot name a measure. Pass name='my_measure'.")
        if taken := [option for option in declared.options if option in RESERVED]:
            raise InputError(f"{declared.name} cannot have an option {taken[0]!r}. Rename it.")
        REGISTRY[declared.name] = declared
        return declared

    return declare


def kind_of(declared: Declarations, label: str) -> Kind:
    """The kind of a measure in saved results."""
    return KINDS[declared[label]["needs"]]
