"""The default `compare`, with its intervals and floors, against plain CKA of the same pairs.

    python -m benchmarks.grid [MOST_GFLOP]

The aim is three times as long plus 0.3 s. A cell of the grid is left out if plain CKA would take
more arithmetic than MOST_GFLOP, by default 1,000, or if its layers would take over 4 GB.
"""

import sys
import time
from itertools import product

import numpy as np

import twinlens as tl

ROWS, FEATURES, LAYERS = (300, 2000, 10_000, 100_000), (64, 768, 4096), (1, 5, 30)


def plain_cka(a, b):
    """In the layers' own precision, with no interval, by whichever formula is cheaper."""
    a, b = ([x - x.mean(axis=0) for x in side] for side in (a, b))
    (rows, width), count = a[0].shape, len(a) + len(b)
    if rows * count < width * (count + 2 * len(a) * len(b)):
        kernels = np.stack([(x @ x.T).ravel() for x in a + b])
        products = kernels @ kernels.T
        lengths = np.sqrt(products.diagonal())
        return (products / np.outer(lengths, lengths))[: len(a), len(a) :]
    norms = [[np.linalg.norm(x.T @ x) for x in side] for side in (a, b)]
    return np.array([[np.linalg.norm(x.T @ y) ** 2 for y in b] for x in a]) / np.outer(*norms)


def seconds(work, *arguments, **options):
    """The best of three, or of one if it is slow."""
    times = []
    while len(times) < 3 and sum(times) < 1.5:
        began = time.perf_counter()
        work(*arguments, **options)
        times.append(time.perf_counter() - began)
    return min(times)


def related_layers(rng, rows, width, count):
    """Each is its own mix of 32 shared signals, with noise."""
    shared = rng.standard_normal((rows, 32), np.float32)
    noise = 3 * rng.standard_normal((rows + count, width), np.float32)
    mixes = rng.standard_normal((count, 32, width), np.float32)
    return [shared @ mix + noise[number : number + rows] for number, mix in enumerate(mixes)]


def main(most_gflop=1000):
    rng, worst = np.random.default_rng(0), 0
    print("  rows features layers    plain   no groups   in groups   share of the aim")
    for rows, width, count in product(ROWS, FEATURES, LAYERS):
        gflop = rows * width * 2 * count * min(rows, width * (1 + count)) / 1e9
        if gflop > float(most_gflop) or 8 * rows * width * count > 4e9:
            continue
        layers = related_layers(rng, rows, width, 2 * count)
        a, b = layers[:count], layers[count:]
        subjects = {"a": dict(enumerate(a)), "b": dict(enumerate(b))}
        groups = np.repeat(np.arange(rows), rng.integers(2, 25, rows))[:rows]
        plain = seconds(plain_cka, a, b)
        ours = [seconds(tl.compare, subjects, groups=each) for each in (None, groups)]
        worst = max(worst, share := max(ours) / (3 * plain + 0.3))
        times = "".join(f"{each:10.2f} s" for each in ours)
        print(f"{rows:7,} {width:7,} {count:6} {plain:7.2f} s{times} {share:12.0%}", flush=True)
    print(f"At worst, {worst:.0%} of the aim.")


if __name__ == "__main__":
    main(*sys.argv[1:])
