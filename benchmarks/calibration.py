"""Do the statistics hold? Simulations in which the truth is known.

    python -m benchmarks.calibration

Intervals: rows come in groups as long as Dyck sentences, and half of each row's variance is shared
with its group. The population's scores follow from its covariance, or for `same_prediction` from
four million independent rows.

Links: each model is a point in one space for its insides and in another for its behaviour. Pairs
that share a model are then dependent, and the two matrices are unrelated.
"""

import numpy as np
from scipy.spatial.distance import cdist

import twinlens as tl
from twinlens.lab.tasks.dyck.splits import Language

FEATURES, TRIALS, LINK_TRIALS = 8, 500, 1000
MEASURES = ["cka_debiased", "cka", "procrustes", "same_prediction"]
LENGTHS = Language(20, 10, 20, 512, seed=0).fresh("train", 50_000).row_counts
SPECTRUM = np.linspace(1.5, 0.5, FEATURES)


def layers(rng, groups, likeness):
    """Two layers whose like-numbered features have this correlation."""
    own, shared = (rng.standard_normal((2, n, FEATURES)) for n in (len(groups), groups.max() + 1))
    x, noise = (own + shared[:, groups]) * SPECTRUM / np.sqrt(2)
    return x, likeness * x + np.sqrt(1 - likeness**2) * noise


def coverage(rng, groups_per_feature, likeness):
    """For each measure: the share of intervals that hold the truth, and that carry a note."""
    x, y = layers(rng, np.arange(4_000_000), likeness)
    agreement = np.mean(x.argmax(axis=1) == y.argmax(axis=1))
    truth = np.array([likeness**2, likeness**2, likeness, agreement])
    covered = noted = np.zeros(len(MEASURES))
    for _ in range(TRIALS):
        lengths = rng.choice(LENGTHS, groups_per_feature * FEATURES)
        groups = np.repeat(np.arange(len(lengths)), lengths)
        x, y = layers(rng, groups, likeness)
        subjects = {"x": {"h": x, "logits": x}, "y": {"h": y, "logits": y}}
        table = tl.compare(subjects, MEASURES, groups=groups, floors=False).table
        covered = covered + ((table["low"] <= truth) & (truth <= table["high"])).to_numpy()
        noted = noted + (table["note"] != "").to_numpy()
    return covered / TRIALS, noted / TRIALS


def false_links(rng, *, confounded):
    """The share of unlinked populations in which a link is found at α = 0.05."""
    width, found = np.repeat([0, 1], 5), 0
    for _ in range(LINK_TRIALS):
        points = rng.standard_normal((2, 10, 3)) + 2 * confounded * width[:, None]
        inside, outside = (-cdist(each, each) for each in points)
        found += tl.link(inside, outside, hold=width if confounded else None).p_value <= 0.05
    return found / LINK_TRIALS


def main():
    rng = np.random.default_rng(0)
    print(f"Coverage of 95% intervals in {TRIALS} trials (and the share with a note)")
    print("groups per feature  correlation  " + "  ".join(f"{name:>15}" for name in MEASURES))
    for groups, likeness in [(40, 0.9), (40, 0.6), (10, 0.6), (3, 0.6), (40, 0.2), (40, 0.0)]:
        cells = (
            f"{c:8.1%} ({n:4.0%})" for c, n in zip(*coverage(rng, groups, likeness), strict=True)
        )
        print(f"{groups:18}  {likeness:11}  " + "  ".join(cells), flush=True)
    rng = np.random.default_rng(0)  # so that this part can be run alone
    print(f"\nFalse links among 10 models at α = 0.05, in {LINK_TRIALS} trials")
    print(f"unrelated matrices: {false_links(rng, confounded=False):.1%}")
    print(f"both driven by width, which is held fixed: {false_links(rng, confounded=True):.1%}")


if __name__ == "__main__":
    main()
