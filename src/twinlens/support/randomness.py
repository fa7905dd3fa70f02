"""Separate random streams, so that drawing more of one thing never changes another."""

import zlib

import numpy as np
from jaxtyping import Integer, UInt64


def stream(purpose: str, *numbers: int) -> np.random.Generator:
    """The generator for one purpose, such as `"weights"`, and its seed."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), *numbers])


def scramble(
    values: Integer[np.ndarray, " n"], purpose: str, seed: int
) -> UInt64[np.ndarray, " n"]:
    """A random number for each value, whatever else is in the batch: SplitMix64 at that index."""
    start = stream(purpose, seed).integers(2**63, dtype=np.uint64)
    z = start + values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)))
