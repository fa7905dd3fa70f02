"""A measure as an object: its options, its declaration, and its form in saved results."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import numpy as np

from twinlens.errors import InputError, Undefined
from twinlens.lens.components import Outputs
from twinlens.lens.measure_kind import Kind
from twinlens.lens.stats.moments import View
from twinlens.lens.stats.softmax import SoftmaxPair


@dataclass(frozen=True)
class Only:
    """Narrows an option's type, as in `Annotated[int, Only("at least 1", lambda k: k >= 1)]`."""

    description: str
    allows: Callable[[Any], bool]


_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
}


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    rule: Only | None

    def check(self, value: Any, measure: str) -> Any:
        """The value in the type of the default, or an error that says what is allowed."""
        kind = type(self.default)
        accepted, wanted = _KINDS.get(kind, (object, ""))
        fits = isinstance(value, accepted)
        if kind in (int, float):
            fits = fits and not isinstance(value, bool) and math.isfinite(value)
        if fits and (self.rule is None or self.rule.allows(value)):
            return kind(value) if kind in _KINDS else value
        wanted = ", ".join(filter(None, [wanted, self.rule.description if self.rule else ""]))
        raise InputError(f"Option {self.name} of {measure} must be {wanted}; found {value!r}.")

    def parse(self, text: str) -> Any:
        """The value that this text means on a command line. `check` judges it afterwards."""
        if isinstance(self.default, str):
            return text
        for number in (int, float):
            try:
                return number(text)
            except ValueError:
                continue
        return {"true": True, "false": False}.get(text.lower(), text)


def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    return {
        name: Option(name, parameter.default, _rule(parameter.annotation))
        for name, parameter in list(inspect.signature(function).parameters.items())[1:]
        if parameter.default is not parameter.empty
    }


def _rule(annotation: Any) -> Only | None:
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return Only(f"one of {', '.join(map(str, arguments))}", arguments.__contains__)
    if get_origin(annotation) is Annotated:
        return next((rule for rule in arguments if isinstance(rule, Only)), None)
    return None


Direction = Literal["similarity", "distance"]
Invariance = Literal["permutation", "rotation", "linear", "scaling", "translation"]
"""What can be done to one side's features without changing the score."""


_ROUNDING = 1e-6


class Value(float):
    """A score that has something to say of itself."""

    note: str
    is_share: bool
    """It is the share of the rows on which something holds."""

    def __new__(cls, value: float, note: str = "", *, is_share: bool = False) -> Self:
        self = super().__new__(cls, value)
        self.note, self.is_share = note, is_share
        return self


@dataclass(frozen=True)
class Damage:
    """How a score rises or falls with the mean of one number for each row, such as a squared error.
    That number is larger where the models differ more, and may be very skewed."""

    of_rows: Callable[[np.ndarray], np.ndarray]
    """From the measure's terms, rows × terms."""
    score_at: Callable[[float, np.ndarray], float]
    """The score for some mean damage, given the means of the terms."""


@dataclass(frozen=True)
class Shortcuts:
    """What the engine may know of a built-in measure besides its declaration."""

    unbiased: bool = False
    """Of a measure on kernels: it is given the unbiased HSIC."""
    reorder: Callable[[Any, Any], Any] | None = None
    """What `prepare` would give for the same rows in another order, from what it gave."""
    from_table: Callable[..., Any] | None = None
    """In place of `prepare`, for a table of distances or inner products. None if it will not do."""
    quantiles: bool = False
    """Its option `quantile` asks for that of its terms, in place of their mean."""
    from_softmax: Callable[[SoftmaxPair, np.ndarray | None], np.ndarray] | None = None
    """Its terms, from what several measures share and each side's logit at the label."""
    damage: Damage | None = None
    """For a measure that has a `finish`."""
    resists_outliers: bool = False
    """A few far rows count for no more than any others."""
    no_interval: str = ""
    """Why it gets none, if its interval covers too seldom in simulation."""
    needs_features: Callable[[Mapping[str, Any]], bool] = lambda options: False
    """With these options, no table will do, whatever its invariances suggest."""


@dataclass(frozen=True, eq=False)
class Measure:
    """A function and its declaration. `twinlens.measure` explains the fields."""

    function: Callable[..., Any]
    name: str
    kind: Kind
    range: tuple[float, float]
    direction: Direction
    symmetric: bool
    invariant_to: tuple[Invariance, ...]
    source: str
    grows: float
    views: tuple[View, ...]
    prepare: Callable[..., Any] | None
    finish: Callable[..., float] | None
    reads: Outputs
    shortcuts: Shortcuts

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)

    @property
    def needs(self) -> str:
        return self.kind.name

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    @property
    def built_in(self) -> bool:
        return self.function.__module__.startswith("twinlens.")

    @cached_property
    def needs_labels(self) -> bool:
        return "labels" in inspect.signature(self.function).parameters

    @cached_property
    def options(self) -> dict[str, Option]:
        prepared = options_of(self.prepare) if self.prepare else {}
        return prepared | options_of(self.function) | dict(self.kind.options)

    @cached_property
    def damage(self) -> Damage | None:
        """That of a plain mean is how far each row's term is from the best score."""
        if self.finish:
            return self.shortcuts.damage
        sign, best = (1, self.range[0]) if self.direction == "distance" else (-1, self.range[1])
        best = best if math.isfinite(best) else 0

        def of_rows(terms: np.ndarray) -> np.ndarray:
            return np.asarray(sign * (np.clip(terms[:, 0], *self.range) - best))

        return Damage(of_rows, lambda damage, _: best + sign * damage)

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


@dataclass(frozen=True, eq=False)
class Choice:
    """A measure with a value for each of its options."""

    measure: Measure
    values: Mapping[str, Any]

    @cached_property
    def options(self) -> str:
        """Those that differ from their defaults, as the tables hold them: `k=5`."""
        return ",".join(
            f"{name}={self.values[name]}"
            for name, option in self.measure.options.items()
            if self.values[name] != option.default
        )

    @property
    def kind(self) -> Kind:
        return self.measure.kind

    @property
    def quantile(self) -> float | None:
        return self.values["quantile"] if self.measure.shortcuts.quantiles else None

    @property
    def label(self) -> str:
        return label(self.measure.name, self.options)

    def values_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name: self.values[name] for name in _option_names(function)}


def label(name: str, options: str) -> str:
    return f"{name}:{options}" if options else name


@cache
def _option_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(options_of(function))


Declarations = Mapping[str, Mapping[str, Any]]
"""Stored with results, so that they open without importing a user's own measures."""


def declarations(choices: Iterable[Choice]) -> Declarations:
    return {choice.label: choice.measure.describe() for choice in choices}


def is_distance(declared: Declarations, measure: str) -> bool:
    return bool(declared[measure]["direction"] == "distance")
