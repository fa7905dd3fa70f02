"""Scoring speed against the textbook formulas, and against other packages where they install.

    python -m benchmarks.comparison [CASE]...

Every side has all the cores, and must give the same scores. Memory is what the work takes beyond
its inputs. The case `levels` times the default `compare` with ten levels against itself without.
"""

import sys
import warnings
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.harness import Side, spread

warnings.simplefilter("ignore")
ROUNDS = 3


def layers(rows, widths):
    """Related float32 layers, as activations are."""
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((rows, 32), np.float32)
    return [
        np.tanh(shared @ rng.standard_normal((32, width), np.float32) / 6)
        + rng.standard_normal((rows, width), np.float32) / 2
        for width in widths
    ]


def centred(x):
    x = x.astype(np.float64)
    x -= x.mean(axis=0)
    return x


def feature_cka(x, y):
    x, y = centred(x), centred(y)
    return float(np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y))


def gram_cka(x, y):
    """With the Gram matrices centred by their means, which is far cheaper than by H·K·H."""
    grams = [each @ each.T for each in (x.astype(np.float64), y.astype(np.float64))]
    for gram in grams:
        gram -= gram.mean(axis=0)
        gram -= gram.mean(axis=1, keepdims=True)
    return float(np.vdot(*grams) / np.linalg.norm(grams[0]) / np.linalg.norm(grams[1]))


def procrustes(x, y):
    x, y = centred(x), centred(y)
    return float(np.linalg.norm(x.T @ y, "nuc") / np.linalg.norm(x) / np.linalg.norm(y))


def pwcca_both_ways(x, y):
    x, y = centred(x), centred(y)
    bases = np.linalg.qr(x).Q, np.linalg.qr(y).Q
    left, correlations, right = np.linalg.svd(bases[0].T @ bases[1], full_matrices=False)
    for own, variates in ((x, bases[0] @ left), (y, bases[1] @ right.T)):
        yield float(np.average(correlations, weights=np.abs(variates.T @ own).sum(axis=1)))


def population(side):
    found = layers(50_000, np.repeat([16, 32, 64, 128, 256], 3))
    if side == "textbook":
        return lambda: [
            value
            for x, y in combinations(found, 2)
            for value in (feature_cka(x, y), *pwcca_both_ways(x, y), procrustes(x, y))
        ]
    from twinlens import compare

    named, plain = dict(enumerate(found)), {"intervals": False, "floors": False}
    return lambda: list(compare(named, ["cka", "pwcca", "procrustes"], **plain).table["value"])


def pair(side, rows, measure="cka"):
    x, y = layers(rows, (768, 768))
    if side == "rsatoolbox":
        from rsatoolbox import data, rdm

        def matrix(rows):
            return rdm.calc_rdm(data.Dataset(rows.astype(np.float64)), method="correlation")

        return lambda: rdm.compare(matrix(x), matrix(y), method="spearman").item()
    from twinlens import score

    formulas = {"feature space": feature_cka, "n × n": gram_cka}
    return lambda: formulas[side](x, y) if side in formulas else score(x, y, measure)


CASES = {
    "population": ("3 measures, 15 models, 50,000 rows", population, (), ["textbook"]),
    "long": ("CKA, 100,000 × 768", pair, (100_000,), ["feature space"]),
    "short": ("CKA, 10,000 × 768", pair, (10_000,), ["n × n"]),
    "rsa": ("RSA, 3,000 × 768", pair, (3000, "rsa"), ["rsatoolbox"]),
}


def contest(title, prepare, arguments, rivals):
    print(title)
    if "rsatoolbox" in rivals and not find_spec("rsatoolbox"):
        print("  rsatoolbox is not installed")
        return
    sides = {name: Side(prepare, name, *arguments) for name in ("twinlens", *rivals)}
    for _ in range(ROUNDS):
        for side in sides.values():
            side.run()
    ours = sides["twinlens"]
    for name, side in sides.items():
        side.close()
        gap = np.abs(np.subtract(side.results[0], ours.results[0])).max()
        assert gap < 1e-5, f"{name} differs by {gap}"
        ratio = f"{spread(np.divide(side.seconds, ours.seconds))}×, scores within {gap:.0e}"
        print(
            f"  {name:14} {spread(side.seconds, 2):>26} s {side.extra / 1e6:6.0f} MB",
            ratio * (side is not ours),
            flush=True,
        )


def saved_layers(rows, widths):
    found = layers(rows, [*widths, 10] * 2)
    names = [*(f"layer{number}" for number in range(len(widths))), "logits"]
    halves = found[: len(names)], found[len(names) :]
    subjects = {n: dict(zip(names, own, strict=True)) for n, own in zip("ab", halves, strict=True)}
    return subjects, None, np.random.default_rng(0).integers(10, size=rows)


def checkpoints():
    from twinlens import load

    run = load(Path(__file__).parents[1] / "docs/reproduction/by_sentence")
    return {seed: run.subject(f"decoder-w64-s{seed}") for seed in "01"}, "unseen_depth", "depth"


LEVELS = {
    "6 layers of 768, 10,000 rows": (saved_layers, 10_000, [768] * 6),
    "4 layers of 256, 50,000 rows": (saved_layers, 50_000, [256] * 4),
    "1 layer of 768, 100,000 rows": (saved_layers, 100_000, [768]),
    "1 layer of 64, 200,000 rows": (saved_layers, 200_000, [64]),
    "two of a study's checkpoints": (checkpoints,),
}


def default_compare(broken_down, make, *arguments):
    from twinlens import compare

    subjects, inputs, by = make(*arguments)
    return lambda: list(
        compare(subjects, inputs=inputs, by=by if broken_down else None).table["value"]
    )


def levels():
    print("The default compare without by=, and with ten levels. The target is 1.5× or less.")
    for title, arguments in LEVELS.items():
        with (
            Side(default_compare, False, *arguments) as whole,
            Side(default_compare, True, *arguments) as parts,
        ):
            for _ in range(1 + ROUNDS):  # the first compiles, and is not counted
                whole.run()
                parts.run()
        assert np.allclose(whole.results[0], parts.results[0], atol=1e-5)
        without, broken_down = whole.seconds[1:], parts.seconds[1:]
        ratio = spread(np.divide(broken_down, without), 2)
        print(
            f"  {title:30} {spread(without, 2)} s, {spread(broken_down, 2)} s: {ratio}×", flush=True
        )


if __name__ == "__main__":
    for case in sys.argv[1:] or [*CASES, "levels"]:
        if case == "levels":
            levels()
        else:
            contest(*CASES[case])
