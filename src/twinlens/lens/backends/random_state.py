"""Keeping what models and loaders draw apart from the program's own random state."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

_END = object()


class _AppleGenerator:
    """PyTorch offers that of MPS only through functions."""

    def __init__(self, mps: Any) -> None:
        self.get_state, self.set_state = mps.get_rng_state, mps.set_rng_state
        self.manual_seed = mps.manual_seed


def _torch_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    on_apple = [_AppleGenerator(torch.mps)] if torch.backends.mps.is_available() else []
    return [torch.default_generator, *torch.cuda.default_generators, *on_apple]


def _saved(others: Sequence[Any] = ()) -> list[Callable[[], object]]:
    """What to call to bring back the present state."""
    return [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state(legacy=False)),  # noqa: NPY002
        *(partial(each.set_state, each.get_state()) for each in (*_torch_generators(), *others)),
    ]


@contextmanager
def own_draws(seed: int | None = None, others: Sequence[Any] = ()) -> Iterator[None]:
    """The global generators of Python, NumPy and PyTorch, and any `others`, are put back after."""
    before = _saved(others)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            for generator in _torch_generators():
                generator.manual_seed(seed)
        yield
    finally:
        for restore in before:
            restore()


def with_own_draws(loader: Iterable[Any]) -> Iterator[Any]:
    """Its batches. It draws from a copy of the random state, to shuffle or to augment."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    held = (getattr(each, "generator", None) for each in (loader, sampler))
    others = [each for each in held if hasattr(each, "get_state")]
    with own_draws(others=others):
        batches, state = iter(loader), _saved(others)
    while True:
        with own_draws(others=others):
            for restore in state:
                restore()
            batch, state = next(batches, _END), _saved(others)
        if batch is _END:
            return
        yield batch
