"""Running out of memory, in whichever library."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinlens.errors import Failure
from twinlens.support.extras import is_a


def is_out_of_memory(error: Exception) -> bool:
    """JAX has no class of error for it, and nor has PyTorch on the host."""
    said = "RESOURCE_EXHAUSTED" in str(error) or "DefaultCPUAllocator" in str(error)
    own_class = isinstance(error, MemoryError) or is_a(error, "torch", "OutOfMemoryError")
    return own_class or (isinstance(error, RuntimeError) and said)


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise Failure(
            "The memory ran out. Set a budget that the machine can give, as with --memory 2GB "
            "(memory=); or choose fewer layers, smaller batches or shorter inputs."
        ) from error
