"""Finding a measure by name, and settling its options."""

import importlib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from twinlens.errors import InputError, listing, unknown
from twinlens.lens.declarations import Choice, Declarations, Measure, Option, label
from twinlens.lens.measures.registry import REGISTRY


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


def stored_label(request: str | Measure, declared: Declarations) -> str:
    """Which of the measures in some results is meant. The name will do if there is only one."""
    text = request.name if isinstance(request, Measure) else str(request)
    name, _, written = text.partition(":")
    name = name.rpartition(".")[2]
    with suppress(InputError):  # the results may be of a user's own measure, which is not at hand
        text = choose(label(name, written)).label
    alike = [stored for stored in declared if stored.partition(":")[0] == name and not written]
    for stored in (text, *(alike if len(alike) == 1 else ())):
        if stored in declared:
            return stored
    raise InputError(f"{text} was not computed. These results have: {listing(declared, most=40)}.")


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
