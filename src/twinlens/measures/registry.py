"""How a measure is declared.

The command line's list, the table in the docs and the property tests are all made from the
declarations, so adding a measure is one edit.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from twinlens.errors import InputError, Undefined, unknown
from twinlens.measures.moments import View
from twinlens.measures.options import Only, Option, options_of

Needs = Literal["moments", "rows", "outputs", "attention", "gradients", "patching", "stress"]
LIVE: tuple[Needs, ...] = ("attention", "gradients", "patching", "stress")
Direction = Literal["similarity", "distance"]
Invariance = Literal["permutation", "rotation", "linear", "scaling", "translation"]
"""What can be done to one side's features without changing the score."""

SHAPE: tuple[Invariance, ...] = ("permutation", "rotation", "scaling", "translation")
SPAN: tuple[Invariance, ...] = (*SHAPE, "linear")
RESERVED = ("labels", "measure", "sample", "seed")  # `twinlens.score` takes these itself
_EXAMPLES = Option("examples", 200, Only("from 2 to 1,000,000", lambda count: 2 <= count <= 10**6))
_ROUNDING = 1e-6

REGISTRY: dict[str, "Measure"] = {}


@dataclass(frozen=True, eq=False)
class Measure:
    """A function and its declaration. `measure` explains the fields."""

    function: Callable[..., Any]
    name: str
    needs: Needs
    range: tuple[float, float]
    direction: Direction
    symmetric: bool
    invariant_to: tuple[Invariance, ...]
    source: str
    grows: float
    views: tuple[View, ...]
    prepare: Callable[..., Any] | None
    finish: Callable[..., float] | None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @property
    def built_in(self) -> bool:
        return self.function.__module__.startswith("twinlens.measures.")

    @property
    def live(self) -> bool:
        """Whether it must run the networks, and so takes only some of the examples."""
        return self.needs in LIVE

    @cached_property
    def needs_labels(self) -> bool:
        return "labels" in inspect.signature(self.function).parameters

    @cached_property
    def options(self) -> dict[str, Option]:
        prepared = options_of(self.prepare) if self.prepare else {}
        return prepared | options_of(self.function) | ({"examples": _EXAMPLES} if self.live else {})

    def describe(self) -> dict[str, Any]:
        """The declaration as plain data. An open end of the range is None."""
        return {
            "name": self.name,
            "summary": self.summary,
            "needs": self.needs,
            "needs_labels": self.needs_labels,
            "range": [end if math.isfinite(end) else None for end in self.range],
            "direction": self.direction,
            "symmetric": self.symmetric,
            "invariant_to": list(self.invariant_to),
            "options": {name: option.default for name, option in self.options.items()},
            "source": self.source,
        }

    def settle(self, value: Any) -> float:
        """The function's result as a score: finite, and not past its range by mere rounding."""
        score, (low, high) = float(value), self.range
        if not math.isfinite(score):
            raise Undefined(f"the formula gave {score}")
        return min(max(score, low), high) if low - _ROUNDING < score < high + _ROUNDING else score


def measure(
    *,
    needs: Needs,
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
    """
    claims = [("needs", needs, Needs), ("direction", direction, Direction)]
    for field, value, allowed in claims + [("invariance", v, Invariance) for v in invariant_to]:
        if value not in get_args(allowed):
            raise unknown(field, value, get_args(allowed))

    def declare(function: Callable[..., Any]) -> Measure:
        declared = Measure(
            function,
            name or function.__name__,
            needs,
            range,
            direction,
            symmetric,
            tuple(invariant_to),
            source,
            grows,
            tuple(views),
            prepare,
            finish,
        )
        if not declared.name.isidentifier():
            raise InputError(f"{declared.name!r} cannot name a measure. Pass name='my_measure'.")
        if declared.name in REGISTRY and REGISTRY[declared.name].built_in:
            raise InputError(f"{declared.name} is a built-in measure. Give yours another name.")
        if taken := [option for option in declared.options if option in RESERVED]:
            raise InputError(f"{declared.name} cannot have an option {taken[0]!r}. Rename it.")
        REGISTRY[declared.name] = declared
        return declared

    return declare
