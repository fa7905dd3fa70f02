"""Compiling a stack's launches for a card that is not there."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from tests.lab.training.fused.shapes import blank_stack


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
    for launch in (*schedule.gradient, *schedule.update):
        if only is None or launch.kernel.__name__ in only:
            built = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.settings)
            assert built.asm["cubin"]
            found.append((built.name, built.metadata.target.arch, built.metadata.shared))
    return found
