"""Finding a measure by name, and settling its options."""

import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from twinlens.errors import InputError, listing, unknown
from twinlens.measures.options import Option, options_of
from twinlens.measures.registry import REGISTRY, Measure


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
    def label(self) -> str:
        return label(self.measure.name, self.options)

    def values_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name: self.values[name] for name in _option_names(function)}


def label(name: str, options: str) -> str:
    return f"{name}:{options}" if options else name


@cache
def _option_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(options_of(function))


def choose(request: str | Measure, /, **keywords: Any) -> Choice:
    """Look up `NAME`, `NAME:option=value,option=value` or `package.module.NAME`."""
    if isinstance(request, Measure):
        found, written = request, ""
    elif isinstance(request, str):
        name, _, written = request.partition(":")
        found = _find(name.strip())
    else:
        raise InputError(f"{request!r} is not a measure. Give a name, or use @twinlens.measure.")

    def option(name: str) -> Option:
        if name not in found.options:
            raise unknown(f"option of {found.name}:", name, found.options)
        return found.options[name]

    values = {name: declared.default for name, declared in found.options.items()}
    for item in filter(None, re.split("[,:]", written)):
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"Cannot read {request!r}. Write options as NAME:option=value.")
        keywords.setdefault(name, option(name).parse(text))
    values |= {name: option(name).check(value, found.name) for name, value in keywords.items()}
    return Choice(found, values)


def choose_all(requests: Iterable[str | Measure]) -> list[Choice]:
    """The same for several, each once."""
    return list({choice.label: choice for choice in map(choose, requests)}.values())


Declarations = Mapping[str, Mapping[str, Any]]
"""Stored with results, so that they open without importing a user's own measures."""


def declarations(choices: Iterable[Choice]) -> Declarations:
    return {choice.label: choice.measure.describe() for choice in choices}


def stored_label(request: str | Measure, declared: Declarations) -> str:
    """Which of the measures in some results is meant. The name will do if there is only one."""
    text = request.name if isinstance(request, Measure) else str(request)
    name, _, written = text.partition(":")
    name = name.rpartition(".")[2]
    if name in REGISTRY:
        text = choose(label(name, written)).label
    alike = [stored for stored in declared if stored.partition(":")[0] == name and not written]
    for stored in (text, *(alike if len(alike) == 1 else ())):
        if stored in declared:
            return stored
    raise InputError(f"{text} was not computed. These results have: {listing(declared, most=40)}.")


def is_distance(declared: Declarations, measure: str) -> bool:
    return bool(declared[measure]["direction"] == "distance")


def _find(name: str) -> Measure:
    if name in REGISTRY:
        return REGISTRY[name]
    module, _, attribute = name.rpartition(".")
    if not all(part.isidentifier() for part in module.split(".")):
        raise unknown("measure", name, REGISTRY)
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ImportError as error:
        raise InputError(
            f"Cannot import the measure {name}: {error}. Put its module on PYTHONPATH."
        ) from None
    if not isinstance(found, Measure):
        raise InputError(f"{name} is not a measure. Declare it with @twinlens.measure.")
    return found
