"""One launch of a kernel, and the sizes of the blocks into which it cuts its work.

The sizes are cautious: each kernel's blocks fit the shared memory of any card from Ampere on.
"""

import sys
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import triton

from twinlens.lab.training.fused.kernels import attention, backward, forward

Settings = dict[str, Any]
"""A kernel's compile-time constants, with Triton's `num_warps` and `num_stages`."""

WEIGHT_PARTS = 8
"""`weights_back` deals a model's slots out among this many programs."""

THREADS_CAN_PARSE = sys.version_info >= (3, 11, 8)
"""Earlier, `ast.parse` raises a SystemError if two threads are in it (CPython gh-106905)."""


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    settings: Settings

    def run(self) -> None:
        # Overflow is expected, and in the interpreter NumPy would warn of it.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            self.kernel[self.grid](*self.arguments, **self.settings)


def compile_together(launches: Iterable[Launch], threads: int) -> None:
    """Left to itself, each launch would compile its kernel when it first runs, on one core."""
    with ExitStack() as stack:
        # A pool of one would not be safe either: this thread parses each kernel for its cache key.
        if THREADS_CAN_PARSE:
            executor = stack.enter_context(ThreadPoolExecutor(threads))
            stack.enter_context(triton.AsyncCompileMode(executor))
        for launch in launches:
            launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.settings)


def tiles(kernel: Any, constants: Settings) -> Settings:
    """How a kernel that works on blocks of slots is to cut up arrays of these sizes."""

    def side(name: str) -> int:
        """The largest block, up to 64, that divides this side."""
        return next(block for block in (64, 32, 16) if constants[name] % block == 0)

    warps = 8 if constants.get("WIDTH", 0) >= 128 else 4
    if kernel in (forward.linear, backward.linear_back):
        blocks = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": side("COLUMNS"), "BLOCK_INNER": side("INNER")}
        return blocks | {"num_warps": 4, "num_stages": 2}
    if kernel in (forward.add_and_norm, backward.norm_back):
        return {"BLOCK_ROWS": 64, "BLOCK_INNER": side("INNER"), "num_warps": warps, "num_stages": 2}
    if kernel is backward.weights_back:
        blocks = {"BLOCK_OUTPUTS": side("OUTPUTS"), "BLOCK_INPUTS": side("INPUTS")}
        return blocks | {"BLOCK_ROWS": 64, "num_warps": 4, "num_stages": 3}
    if kernel in (attention.attend, attention.queries_back, attention.keys_back):
        return {"BLOCK_ROWS": 32, "BLOCK_VISITED": 32, "num_warps": 4, "num_stages": 1}
    if kernel is forward.cross_entropy:
        return {"BLOCK_ROWS": 64, "BLOCK_INNER": side("WIDTH")}
    if kernel is forward.embed:
        return {"BLOCK_ROWS": 32, "num_warps": warps}
    assert kernel is backward.embed_back
    return {"BLOCK_ROWS": 64, "num_warps": warps}
