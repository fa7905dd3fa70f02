"""p-values for the best of many scores, and intervals that say when they may not cover."""

import numpy as np
import pytest
import torch
from scipy import stats

import twinlens as tl
from tests.lens.measures.cases import BUILT_IN, OBVIOUS, related, score
from twinlens.lens.stats import permutation


def scan(rng, groups, widths=(2, 3, 6)):
    """Unrelated layers in which the rows of a group are much alike."""
    shared = (rng.standard_normal((groups.max() + 1, width))[groups] for width in widths)
    return {f"layer{n}": x + rng.standard_normal(x.shape) / 2 for n, x in enumerate(shared)}


@pytest.mark.parametrize("name", [n for n, each in BUILT_IN.items() if not each.needs_labels])
def test_every_measure_gives_what_scoring_each_order_afresh_gives(name):
    x, y = related(rows=30, widths=(3, 3))
    y = y[::-1]  # so that the p-value is not simply the least
    orders = permutation.design(np.arange(30), 4000, seed=0).orders(19, seed=0)
    own = np.array([score(x, y[order], name) for order in orders])
    own *= -1 if BUILT_IN[name].direction == "distance" else 1
    subjects = {"x": {"h": x, "logits": x}, "y": {"h": y, "logits": y}}
    table = tl.compare(subjects, name, permutations=19, intervals=False).table
    assert table["p_value"][0] == np.mean(own >= own[0] - 1e-9)


@pytest.mark.parametrize("name", ["cka", "cka_debiased"])
@pytest.mark.parametrize("width", [3, 90], ids=["by features", "by kernels"])
def test_the_adjustment_is_by_the_maximum_under_the_same_permutations(name, width):
    rng = np.random.default_rng(0)
    a, b = (dict(enumerate(rng.standard_normal((2, 24, width)))) for _ in "ab")
    b[1] = b[1] + a[0]
    groups = np.arange(24) // 2
    orders = list(permutation.design(groups, 4000, seed=0).orders(39, seed=0))
    assert all((groups[order][::2] == groups[order][1::2]).all() for order in orders)
    null = np.array(
        [[OBVIOUS[name](x, y[o], groups) for x in a.values() for y in b.values()] for o in orders]
    )
    result = tl.compare({"a": a, "b": b}, name, groups=groups, permutations=39)
    maxima = null.max(axis=1)
    assert list(result.table["p_adjusted"]) == [np.mean(maxima >= each) for each in null[0]]
    level = np.sort(maxima)[-3]
    expected = np.maximum(0, (null[0] - level) / (1 - level))
    assert list(result.table["calibrated"]) == pytest.approx(list(expected), abs=1e-5)
    assert "Allowing for all 4 tried, the best score, of a/0 with b/1, is more" in result.summary


def test_correlated_rows_in_unequal_groups_raise_no_false_alarms():
    rng, alarms = np.random.default_rng(0), {True: [], False: []}
    for seed in range(40):
        groups = np.repeat(np.arange(30), rng.integers(2, 12, 30))
        subjects = {"a": scan(rng, groups), "b": scan(rng, groups)}
        for told, found in alarms.items():
            options = {"groups": groups if told else None, "intervals": False, "floors": False}
            table = tl.compare(subjects, "cka", permutations=19, seed=seed, **options).table
            found.append(table["p_adjusted"].min() <= 0.05)
    assert sum(alarms[True]) <= 6 < 36 <= sum(alarms[False])


def test_models_are_tested_on_a_sample_of_whole_groups_and_some_measures_cannot_be():
    torch.manual_seed(0)
    models = {name: torch.nn.Sequential(torch.nn.Linear(4, 3)) for name in "ab"}
    x, measures = torch.randn(900, 4), ["cka", "stitching", "accuracy_gap", "kl_divergence"]
    options = {"groups": np.arange(900) // 3, "labels": [0] * 900, "sample": 300}
    table = tl.compare(models, measures, inputs=x, permutations=99, **options).table
    table = table.drop_duplicates("measure").set_index("measure")
    assert table["p_value"]["cka"] == 0.01
    assert "tested on 300 of the 900 rows" in table["note"]["cka"]
    assert list(table.index[table["p_value"].isna()]) == ["accuracy_gap", "stitching"]
    assert "no p-value" in table["note"]["stitching"]
    assert "p_value" not in tl.compare(models, inputs=x).table
    with pytest.raises(tl.InputError, match="permutations must be"):
        tl.compare(models, inputs=x, permutations=True)


def test_one_huge_group_gets_a_note():
    x, y = related(rows=3000, widths=(2, 2))
    groups = np.repeat(np.arange(201), [2000] + [5] * 200)
    table = tl.compare(
        {"a": {"h": x, "logits": x}, "b": {"h": y, "logits": y}}, groups=groups
    ).table
    assert all("a few large groups" in note for note in table["note"])


def test_full_agreement_on_a_sample_is_not_certainty():
    x = related(rows=200)[0]
    for groups in (200, 50):
        table = tl.compare(
            {"a": x, "b": 2 * x}, ["same_prediction", "kappa"], groups=np.arange(200) % groups
        ).table
        exact = stats.binomtest(groups, groups).proportion_ci()
        assert (table["low"][0], table["high"][0]) == pytest.approx(exact)
        assert table["note"][1] == "no interval: every group gives the same score"


@pytest.mark.parametrize(
    ("sizes", "rows"), [([1] + [20] * 40, 800), ([5] * 40 + [900], 205), ([2, 3, 5, 8, 13, 21], 12)]
)
def test_an_odd_group_costs_the_others_neither_their_rows_nor_their_power(sizes, rows):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    x = related(rows=len(groups))[0]
    row = tl.compare({"a": x, "b": 2 * x}, "cka", groups=groups, permutations=99).table.iloc[0]
    assert f"tested on {rows} of the {len(groups):,} rows, where it is 1" in row["note"]
    assert row["p_value"] <= 0.02


def test_intervals_that_cover_too_seldom_in_simulation_are_left_empty():
    x, y = related(rows=400, widths=(4, 4))
    options = {"intervals": "all", "sample": 60}
    assert "weights are too unstable" in tl.compare({"a": x, "b": y}, "pwcca").table["note"][0]
    assert (
        "end of its range"
        in tl.compare({"a": x, "b": x + y / 99}, "rsa", **options).table["note"][0]
    )
    unrelated = tl.compare({"a": x, "b": y[::-1]}, "permutation_distance")
    assert "its shuffled baseline" in unrelated.table["note"][0]
    first, second = np.random.default_rng(0).standard_normal((2, 4, 4))
    assert "too few models for an interval" in tl.link(first, second).note
