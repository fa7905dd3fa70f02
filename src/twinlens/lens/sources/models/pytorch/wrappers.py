"""Modules that only hold another: `torch.compile` and the parallel wrappers. Imports no PyTorch."""

from typing import Any

from twinlens.support.extras import is_a


def unwrapped(module: Any) -> Any:
    if is_a(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        return unwrapped(module._orig_mod)
    if any(
        is_a(module, "torch.nn.parallel", n) for n in ("DataParallel", "DistributedDataParallel")
    ):
        return unwrapped(module.module)
    return module
