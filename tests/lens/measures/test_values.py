"""Each measure against an independent implementation, or an obvious loop."""

import json
from itertools import combinations

import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial import distance
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit

import twinlens as tl
from tests.command import DATA
from tests.lens.measures.cases import BUILT_IN, INSIDE, related, rotation, score
from twinlens.lens.measures import distances, prediction
from twinlens.lens.stats import jackknife, views

REFERENCE = json.loads((DATA / "pairs.json").read_text())


@pytest.mark.parametrize("pair", REFERENCE)
def test_reference_values(pair):
    with np.load(DATA / "pairs.npz") as arrays:
        x, y = arrays[f"{pair}_x"], arrays[f"{pair}_y"]
    # One row of `rectified` is constant. The reference counts its correlations as 0.
    options = {"rsa": {"constant_rows": "zero"}} if pair == "rectified" else {}
    found = {name: score(x, y, name, **options.get(name, {})) for name in REFERENCE[pair]}
    assert found == pytest.approx(REFERENCE[pair], rel=1e-6, abs=1e-6)


def test_every_measure_of_representations_has_a_reference_value():
    below = {"cknna", "predictivity", "relative_error", "cosine"}
    assert set(REFERENCE["plain"]) == set(INSIDE) - below


def test_paired_measures_match_their_formulas():
    x, y = related()
    assert score(x, y, "relative_error") == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x))
    cosines = [1 - distance.cosine(*pair) for pair in zip(x, y, strict=True)]
    assert score(x, y, "cosine") == pytest.approx(np.mean(cosines))


def test_behavioural_measures_match_loops():
    a, b = related(rows=200, widths=(4, 4))
    labels = (a + b).argmax(axis=1)
    first, second = (
        [list(row).index(max(row)) for row in a],
        [list(row).index(max(row)) for row in b],
    )

    def agreement(p, q):
        return sum(i == j for i, j in zip(p, q, strict=True)) / len(p)

    def kappa(p, q):
        chance = sum(p.count(value) * q.count(value) for value in set(p)) / len(p) ** 2
        return (agreement(p, q) - chance) / (1 - chance)

    odds = special.softmax(a, axis=1), special.softmax(b, axis=1)
    expected = {
        "same_prediction": agreement(first, second),
        "kappa": kappa(first, second),
        "error_consistency": kappa(list(first == labels), list(second == labels)),
        "jensen_shannon": np.mean(distance.jensenshannon(*odds, base=2, axis=1) ** 2),
        "accuracy_gap": abs(agreement(first, labels) - agreement(second, labels)),
        "right_to_wrong": np.mean((first == labels) & (second != labels)),
        "wrong_to_right": np.mean((first != labels) & (second == labels)),
        "perplexity_ratio": stats.gmean(np.divide(*odds)[np.arange(200), labels]),
    }
    assert {name: score(a, b, name, labels=labels) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["correlation", "cosine", "euclidean", "manhattan"])
@pytest.mark.parametrize("method", ["spearman", "pearson", "kendall"])
def test_rsa_options_match_scipy(metric, method):
    x, y = related(rows=40)
    tables = [distance.pdist(each, metric.replace("manhattan", "cityblock")) for each in (x, y)]
    correlate = {
        "spearman": stats.spearmanr,
        "pearson": stats.pearsonr,
        "kendall": stats.kendalltau,
    }
    expected = correlate[method](*tables).statistic
    assert score(x, y, "rsa", distance=metric, method=method) == pytest.approx(expected)


def test_ridge_gulp_matches_its_formula():
    x, y = (each - each.mean(axis=0) for each in related(widths=(6, 4)))
    x, y = x / np.linalg.norm(x), y / np.linalg.norm(y)
    hat_x, hat_y = (m @ np.linalg.solve(m.T @ m + 0.1 * np.eye(m.shape[1]), m.T) for m in (x, y))
    assert score(x, y, "gulp_distance", ridge=0.1) == pytest.approx(np.linalg.norm(hat_x - hat_y))


def test_rbf_bandwidth_matches_its_formula():
    kernels = []
    for each in related(rows=31):
        squared = distance.cdist(each, each, "sqeuclidean")
        centring = np.eye(31) - 1 / 31
        kernels.append(centring @ np.exp(-squared / (2 * 0.4**2 * np.median(squared))) @ centring)
    expected = np.vdot(*kernels) / np.prod([np.linalg.norm(kernel) for kernel in kernels])
    assert score(*related(rows=31), "cka_rbf", bandwidth=0.4) == pytest.approx(expected)


def test_cknna_and_capa_match_their_authors_code():
    """Huh et al.'s on unit rows, without the 1e-6 in its denominator; and lm-sim 0.1.1."""
    x, y = related()
    assert score(x, y, "cknna") == pytest.approx(0.26210304490374)
    assert score(y, x, "cknna") == pytest.approx(0.26191764778923)
    assert score(x, y, "capa", labels=(x + y).argmax(axis=1)) == pytest.approx(-0.01725519029563)


def test_kl_divergence_matches_scipy():
    a, b = related()
    a[:, 0] = -np.inf
    expected = stats.entropy(special.softmax(a, axis=1), special.softmax(b, axis=1), axis=1)
    assert score(a, b, "kl_divergence") == pytest.approx(expected.mean())
    assert score(a, b, "kl_divergence", quantile=0.9) == pytest.approx(np.quantile(expected, 0.9))
    with pytest.raises(tl.InputError, match="undefined"):
        score(b, a, "kl_divergence")


@pytest.mark.parametrize("widths", [(6, 3), (90, 3)], ids=["narrow", "wide"])
def test_predictivity_matches_scikit_learn(widths):
    (x, y), groups = related(rows=80, widths=widths), np.arange(80) // 2
    folds, predicted = jackknife.assign(groups, 20, seed=0) % 5, np.empty_like(y)
    penalties = {"alpha": prediction.PENALTIES * np.sum((x - x.mean(axis=0)) ** 2)}
    for fold in range(5):
        own = folds != fold
        search = GridSearchCV(
            Ridge(), penalties, scoring="neg_mean_squared_error", cv=PredefinedSplit(folds[own])
        )
        predicted[~own] = search.fit(x[own], y[own]).predict(x[~own])
    found = tl.compare({"x": x, "y": y}, "predictivity", groups=groups).table["value"][0]
    assert found == pytest.approx(r2_score(y, predicted, multioutput="variance_weighted"))


def test_unrelated_layers_predict_nothing_however_wide_or_grouped():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    x, y = rng.standard_normal((2, 200, 180))
    assert -0.05 < score(x, y, "predictivity") < 0.005 < 0.8 < score(x, y, "regression_r2")
    grouped = {"x": x[groups], "y": y[groups]}
    assert tl.compare(grouped, "predictivity", groups=groups).table["value"].max() < 0.005
    assert tl.compare(grouped, "predictivity").table["value"].max() < 0.005  # as they are copies


@pytest.mark.parametrize("name", ["mutual_knn", "knn_jaccard", "rank_similarity", "cknna"])
def test_tied_neighbours_invent_no_agreement(name):
    rng = np.random.default_rng(0)
    x, y = np.eye(3)[rng.integers(3, size=(2, 600))]
    row = tl.compare({"x": x, "y": y}, name).table.iloc[0]
    assert row["value"] == pytest.approx(row["floor"], abs=0.01)
    assert "ties, broken at random" in row["note"]
    with pytest.raises(tl.InputError, match="point the same way"):
        score(*rng.uniform(1, 2, (2, 600, 1)), name)


def test_rounding_is_not_ranked():
    classes = np.arange(40) % 4
    rows = np.column_stack([np.eye(40), np.eye(4)[classes]])
    x, y = (np.float32(rows @ rotation(44, seed)) for seed in (0, 1))
    assert score(x, y, "rsa", distance="euclidean") == pytest.approx(1)
    with pytest.raises(tl.InputError, match="equally far apart"):
        score(np.float32(rotation(40)), y, "rsa", distance="euclidean")
    noise = 1e-15 * np.random.default_rng(0).standard_normal((6, 6))
    with pytest.raises(tl.InputError, match="do not vary"):
        tl.link(1 + noise, noise)


def test_uniformity_says_when_it_cannot_tell_and_on_unit_rows_it_can():
    rng = np.random.default_rng(0)
    spread, collapsed = rng.standard_normal((100, 768)), rng.normal(10, 0.3, (100, 768))
    with pytest.warns(tl.ScoreWarning) as warned:
        tl.score(spread, collapsed, "uniformity_difference")
    assert "set unit_rows=true" in str(warned[-1].message)
    first, second = (
        np.log(np.exp(-4 * distance.pdist(x, "cosine")).mean()) for x in (spread, collapsed)
    )
    found = score(spread, collapsed, "uniformity_difference", unit_rows=True)
    assert found == pytest.approx(second - first) == pytest.approx(3.99, abs=0.01)


@pytest.mark.parametrize("dependency", ["none", "with a constant", "through zero", "dead"])
def test_eigenspace_overlap_spans_the_uncentred_columns(dependency):
    x, y = related()
    extra = {"none": x[:, 0] ** 2, "with a constant": x[:, 0] + 1, "through zero": 2 * x[:, 0]}
    x = np.column_stack([x, extra.get(dependency, np.full(len(x), 3.0))])
    bases = [np.linalg.svd(m).U[:, : np.linalg.matrix_rank(m)] for m in (x, y)]
    expected = np.linalg.norm(bases[0].T @ bases[1]) ** 2 / 7
    assert score(x, y, "eigenspace_overlap") == pytest.approx(expected)


@pytest.mark.parametrize("name", [n for n in INSIDE if BUILT_IN[n].needs == "moments"])
def test_reducing_a_wide_layer_changes_no_score(name, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = related(rows=30)
    x, y = x @ rng.standard_normal((6, 80)), y @ rng.standard_normal((6, 50))
    reduced = [score(a, b, name) for a, b in combinations([x, y, y[:, :9]], 2)]
    monkeypatch.setattr(views, "is_wide", lambda width, rows: False)
    plain = [score(a, b, name) for a, b in combinations([x, y, y[:, :9]], 2)]
    assert reduced == pytest.approx(plain, abs=1e-6)


@pytest.mark.parametrize("name", [n for n in INSIDE if BUILT_IN[n].needs == "rows"])
def test_the_size_of_a_block_changes_no_score(name, monkeypatch):
    whole = score(*related(), name)
    monkeypatch.setattr(distances, "BLOCK_VALUES", 7 * 120)
    assert score(*related(), name) == pytest.approx(whole, rel=1e-9)
