"""Compiling a stack's launches for a card that is not there."""

import ast
import threading
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from tests.lab.training.fused.shapes import blank_stack
from twinlens.lab.training.fused.launches import compile_together


def _refuse(**kernel):
    raise AssertionError(f"{kernel['repr']} was not compiled with the others")


def compile_step(capability, settings, only=None):
    """Each launch's kernel, target and bytes of shared memory.

    With a driver that only names the target, a launch goes its usual way to `triton.compile`, so
    its arguments are typed and specialised as they would be on the card.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    schedule, found = blank_stack(**settings).schedule, []
    launches = (*schedule.gradient, *schedule.update)
    launches = [each for each in launches if only is None or each.kernel.__name__ in only]
    compile_together(launches, threads=2)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = _refuse
        for launch in launches:
            built = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.settings)
            assert built.asm["cubin"]
            found.append((built.name, built.metadata.target.arch, built.metadata.shared))
    return found


def threads_that_parse():
    """The threads that Triton parses in while it compiles two small kernels afresh."""
    threads, parse = set(), ast.parse

    def noting(*arguments, **options):
        threads.add(threading.current_thread().name)
        return parse(*arguments, **options)

    with patch.object(ast, "parse", noting):
        assert len(compile_step(90, {"width": 16}, {"square_norm", "advance"})) == 2
    return threads
