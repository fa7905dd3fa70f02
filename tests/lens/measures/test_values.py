"""Each measure against an independent implementation, or an obvious loop."""

import json
from itertools import combinations

import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial import distance

from tests.command import DATA
from tests.lens.measures.cases import BUILT_IN, INSIDE, related, score
from twinlens.lens.measures import distances
from twinlens.lens.stats import views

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
    assert set(REFERENCE["plain"]) == set(INSIDE)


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


def test_tied_neighbours_go_to_the_earlier_row():
    x, y = related(rows=12)
    x, y = np.tile(x, (5, 1)), np.repeat(y, 5, axis=0)

    def nearest(rows, i):
        others = [j for j in range(60) if j != i]
        return set(sorted(others, key=lambda j: (distance.cosine(rows[i], rows[j]), j))[:7])

    expected = np.mean([len(nearest(x, i) & nearest(y, i)) / 7 for i in range(60)])
    assert score(x, y, "mutual_knn", k=7) == pytest.approx(expected)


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
