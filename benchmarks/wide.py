"""Cliffs in time over a grid of rows and features, and the cost of a permutation test.

python -m benchmarks.wide
"""

import time

import numpy as np

import twinlens as tl
from benchmarks.comparison import layers

SHAPES = [(300, 90_000), (300, 9000), (300, 900), (1000, 30_000), (1000, 3000), (1000, 900)]
SHAPES += [(3000, 9000), (3000, 900), (30_000, 900)]


def seconds(work, *arguments, rounds=3, **options):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        work(*arguments, **options)
        times.append(time.perf_counter() - began)
    return min(times)


def products(x, y):
    """The least that CKA needs: the two Gram matrices, or the three products of the features."""
    return (x @ x.T, y @ y.T) if len(x) < x.shape[1] else (x.T @ x, y.T @ y, x.T @ y)


def main():
    print("CKA with its interval and floor, and as a multiple of the products that it needs")
    for rows, features in SHAPES:
        cells = []
        for kind in (np.float64, np.float32):
            x, y = (each.astype(kind) for each in layers(rows, (features, features)))
            ours = seconds(tl.compare, {"x": x, "y": y}, "cka")
            cells.append(f"{kind.__name__} {ours:6.2f} s {ours / seconds(products, x, y):5.1f}×")
        print(f"{rows:7,} × {features:6,}", *cells, sep="   ", flush=True)
    found = layers(1000, [768] * 26)
    subjects = {"a": dict(enumerate(found[:13])), "b": dict(enumerate(found[13:]))}
    for count in (0, 199):
        taken = seconds(tl.compare, subjects, "cka", permutations=count, rounds=1)
        print(f"13 × 13 layers of 1,000 × 768, with {count} permutations: {taken:.0f} s")


if __name__ == "__main__":
    main()
