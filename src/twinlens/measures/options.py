"""A measure's options: its keyword-only parameters, checked against their annotations."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args, get_origin

from twinlens.errors import InputError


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
        wanted = f"{wanted}, {self.rule.description}" if self.rule else wanted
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
