"""`jax.jit`, with the settings that suit small models on a CPU."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

_CPU_OPTIONS = {
    # At these sizes, the kernel library's sums cost more to call than to do.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}


@cache
def _options() -> dict[str, Any]:
    """Those that this version of XLA knows. They change only the speed and the last digits."""
    known = {}
    for name, value in _CPU_OPTIONS.items() if jax.default_backend() == "cpu" else ():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
            known[name] = value
    return known


def compiled(function: Callable[P, R], **settings: Any) -> Callable[P, R]:
    """It starts no device until it is called."""
    program = cache(lambda: jax.jit(function, compiler_options=_options(), **settings))

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        result: R = program()(*arguments, **keywords)
        return result

    return call
