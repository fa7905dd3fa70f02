"""Running out of memory, in whichever library."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinlens.errors import Failure, InputError
from twinlens.support.extras import is_a
from twinlens.support.sizes import in_bytes

_SAID = (
    "RESOURCE_EXHAUSTED",  # JAX
    "DefaultCPUAllocator",  # PyTorch, on the host
    "out of memory",  # MPS, and CUDA outside PyTorch's own allocator
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
    "Failed to allocate memory",  # onnxruntime
)


def is_out_of_memory(error: BaseException) -> bool:
    """Most libraries have no class of error for it."""
    if isinstance(error, MemoryError) or is_a(error, "torch", "OutOfMemoryError"):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _SAID)


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """As `suppress`, but a lack of memory is never taken for one of these."""
    try:
        yield
    except kinds as error:
        if is_out_of_memory(error):
            raise


def require_room_for_weights(name: str, size: int, memory: int | None) -> None:
    """Before any are loaded. They may take up to four fifths of a budget."""
    if memory is not None and size > 0.8 * memory:
        raise InputError(
            f"Running {name} needs at least {in_bytes(size / 0.8)}, and the budget is "
            f"{in_bytes(memory)}. Raise memory."
        )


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
