from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

import twinlens as tl
from twinlens.lens.stats.mantel import holm


def nearness(points):
    return -cdist(points, points)


def population(models, noise, seed=0):
    points, other = np.random.default_rng(seed).standard_normal((2, models, 3))
    return nearness(points), nearness(points + noise * other)


def test_the_correlation_and_exact_p_value_match_a_loop():
    inside, outside = population(6, noise=1)
    pairs = np.triu_indices(6, k=1)
    null = [
        spearmanr(inside[np.ix_(order, order)][pairs], outside[pairs]).statistic
        for order in permutations(range(6))
    ]
    link = tl.link(inside, outside)
    assert link.correlation == pytest.approx(null[0])
    assert link.p_value == pytest.approx(np.mean(np.abs(null) >= abs(null[0]) - 1e-12))


def test_a_real_link_is_found_in_either_direction():
    inside, outside = population(14, noise=0.3)
    link, opposite = tl.link(inside, outside), tl.link(inside, -outside)
    assert 0.5 < link.low < link.correlation < link.high <= 1
    assert link.p_value == opposite.p_value == 1e-4
    assert opposite.correlation == pytest.approx(-link.correlation)


def test_unlinked_models_are_rejected_about_one_time_in_twenty():
    p_values = [tl.link(*population(7, noise=1e6, seed=seed)).p_value for seed in range(300)]
    assert 0.02 <= np.mean(np.array(p_values) <= 0.05) <= 0.08


def test_holding_width_fixed_removes_a_link_that_width_made():
    width = np.tile([16, 64], 8)
    points = np.random.default_rng(0).standard_normal((2, 16, 3)) + width[:, None] / 8
    inside, outside = map(nearness, points)
    assert tl.link(inside, outside).p_value < 0.01
    held = tl.link(inside, outside, hold=width)
    assert held.p_value > 0.1
    assert held.low < 0 < held.high


def test_a_test_that_cannot_reach_significance_says_so():
    link = tl.link(*population(5, 0.5), hold=[0, 0, 0, 1, 2])
    assert "only 6 permutations" in link.note
    assert link.p_least == 1 / 6
    assert np.isnan([link.low, link.high]).all()


def test_labelled_matrices_and_covariates_are_matched_by_name():
    names = list("abcdefgh")
    inside, outside = (pd.DataFrame(each, names, names) for each in population(8, noise=0.5))
    levels = dict(zip(names, [0, 0, 0, 1, 1, 1, 1, 1], strict=True))
    expected = tl.link(inside.to_numpy(), outside.to_numpy(), hold=list(levels.values()))
    assert tl.link(inside, outside.iloc[::-1], hold=pd.Series(levels)[::-1]) == expected
    with pytest.raises(tl.InputError, match=r"missing or repeated: .*h"):
        tl.link(inside, outside.iloc[:7, :7])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda m: m[:3, :3], {}, "4 to 500 models"),
        (lambda m: m[:5, :5], {}, "cover 5 and 6 models"),
        (lambda m: np.where(m == m[1, 4], np.nan, m), {}, "no score for 1 and 4"),
        (np.ones_like, {}, "do not vary"),
        (np.copy, {"hold": [1, 2]}, "a value for each of the 6"),
        (np.copy, {"hold": range(6)}, "its own value"),
    ],
)
def test_bad_matrices(change, options, message):
    inside, outside = population(6, noise=1)
    with pytest.raises(tl.InputError, match=message):
        tl.link(change(inside), outside, **options)


def test_holms_adjustment():
    adjusted = holm(np.array([0.03, np.nan, 0.01, 0.04]))
    np.testing.assert_allclose(adjusted, [0.06, np.nan, 0.03, 0.06])
