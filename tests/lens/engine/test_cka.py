"""CKA of whole families of pairs, by either route, against the obvious formulas."""

from itertools import permutations

import numpy as np
import pytest
from scipy import stats

import twinlens as tl
from tests.lens.measures.cases import OBVIOUS, obvious_cka, obvious_debiased, related
from twinlens.lens.engine import activations, cka_groups, cka_products, cka_scores
from twinlens.lens.stats import jackknife

SIZES = {
    "single rows": [1] * 90,
    "unequal": np.random.default_rng(0).integers(1, 9, 30),
    "one is half": [40, *[4] * 10],
    "one is half without a block": [36, *[4] * 10],
    "one is most": [90, *[3] * 8],
}


@pytest.fixture(params=["by_rows", "by_features"])
def _route(request, monkeypatch):
    monkeypatch.setattr(cka_products, "by_cheaper_route", getattr(cka_products, request.param))


@pytest.mark.usefixtures("_route")
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("cramped", [False, True], ids=["roomy", "cramped"])
def test_scores_and_intervals_are_those_of_the_obvious_formulas(sizes, cramped, monkeypatch):
    monkeypatch.setattr(cka_scores.KernelKind, "groups_for_an_interval", lambda *_: 5)
    monkeypatch.setattr(jackknife, "is_lopsided", lambda sizes: False)
    if cramped:
        monkeypatch.setattr(activations, "CHUNK_ROWS", 32)
        monkeypatch.setattr(activations, "FEWEST_CHUNK_ROWS", 32)
        monkeypatch.setattr(cka_products, "_PANEL", 8)
        monkeypatch.setattr(cka_groups, "_SMALL_GROUP", 4)
        monkeypatch.setattr(cka_scores, "_LAYERS_A_SIDE", 3)
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(SIZES[sizes])), SIZES[sizes])
    groups = np.concatenate([np.unique(groups), rng.permutation(groups[1:][np.diff(groups) == 0])])
    shared = rng.standard_normal((len(groups), 3)) + rng.standard_normal((99, 3))[groups]

    def layer(width):
        return np.tanh(shared @ rng.standard_normal((3, width))) + rng.normal(
            5, 0.3, (len(groups), width)
        )

    a, b = {"p": layer(2), "q": layer(19)}, {"r": layer(3), "s": layer(5)}
    table = tl.compare({"a": a, "b": b}, groups=groups).table
    count = jackknife.block_count(groups.max() + 1)
    blocks = jackknife.assign(groups, count, seed=0)
    assert len(table) == 8
    for cell in table.itertuples():
        x, y, formula = a[cell.component_a], b[cell.component_b], OBVIOUS[cell.measure]
        without = [formula(x[kept], y[kept], groups[kept]) for kept in blocks != np.c_[:count]]
        pseudo = count * formula(x, y, groups) - (count - 1) * np.array(without)
        ends = stats.t.interval(0.95, count - 1, pseudo.mean(), stats.sem(pseudo))
        ends = np.clip(ends, 0 if cell.measure == "cka" else -1, 1)
        assert cell.value == pytest.approx(formula(x, y, groups), abs=1e-10)
        if "bias is larger" in cell.note:
            assert cell.measure == "cka"
            continue
        assert (cell.low, cell.high) == pytest.approx(tuple(ends), abs=1e-8)


def test_the_floor_is_the_mean_over_every_shuffle():
    x, y = related(rows=6, widths=(3, 4))
    table, rows = tl.compare({"x": x, "y": y}).table, np.arange(6)
    for cell in table.itertuples():
        every = [OBVIOUS[cell.measure](x, y[list(order)], rows) for order in permutations(rows)]
        assert cell.floor == pytest.approx(np.mean(every), abs=1e-12)


def test_unrelated_layers_in_groups_score_nothing():
    rng, found = np.random.default_rng(0), []
    for _ in range(20):
        groups = np.repeat(np.arange(60), rng.integers(2, 25, 60))
        x, y = rng.standard_normal((2, 60, 64))[:, groups] + rng.standard_normal(
            (2, len(groups), 64)
        )
        found.append(tl.compare({"x": x, "y": y}, groups=groups, intervals=False).table["value"])
    debiased, plain = np.mean(found, axis=0)
    assert plain > 0.2
    assert abs(debiased) < 0.01


def test_debiasing_takes_four_groups():
    x, y = related()
    table = tl.compare({"x": x, "y": y}, list(OBVIOUS), groups=np.arange(120) % 3).table
    assert table["value"][0] == pytest.approx(obvious_cka(x, y))
    assert np.isnan(table["value"][1])
    assert "at least 4 independent groups of rows, and there are 3" in table["note"][1]


@pytest.mark.usefixtures("_route")
@pytest.mark.parametrize(
    "trap", ["none", "huge feature", "huge row", "strong groups", "first rows"]
)
def test_float32_moves_no_score_by_a_millionth(trap, monkeypatch):
    monkeypatch.setattr(cka_scores, "_WORTH_FLOAT32", 0)
    rng, groups = np.random.default_rng(0), np.arange(600) // 20
    x, y = (each + 100 for each in related(rows=600, widths=(300, 200)))
    for z in (x, y):
        if trap == "huge feature":
            z[:, 0] = 300 * (z[:, 0] - 100)
        elif trap == "huge row":
            z[7] += 3000 * rng.standard_normal(z.shape[1])
        elif trap == "strong groups":
            z += 30 * rng.standard_normal((30, z.shape[1]))[groups]
        elif trap == "first rows":
            z[::20, :3] += 3000
    x, y = x.astype(np.float32), y.astype(np.float32)
    found = tl.compare({"x": x, "y": y}, list(OBVIOUS), groups=groups).table["value"]
    assert list(found) == pytest.approx(
        [obvious_cka(x, y), obvious_debiased(x, y, groups)], abs=1e-6
    )
