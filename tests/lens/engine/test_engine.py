"""Batching, memory, intervals and floors."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import twinlens as tl
from tests.lens.measures.cases import BUILT_IN, related, score
from twinlens.lens.backends.arrays import Arrays
from twinlens.lens.engine.budget import Settings
from twinlens.lens.measures.choice import choose_all
from twinlens.lens.notes import Notes
from twinlens.lens.pipeline import run
from twinlens.lens.requests import plan
from twinlens.lens.row_index import Batch, Inputs
from twinlens.lens.source import Source
from twinlens.lens.stats import jackknife
from twinlens.lens.subjects import Opened, Subject


class InBatches(Inputs):
    labelled, rows, groups = True, 0, 0
    describe = str

    def __init__(self, rows, size):
        self.rows = self.groups = rows
        self.size = size

    def batches(self):
        for ids in np.split(np.arange(self.rows), range(self.size, self.rows, self.size))[::-1]:
            yield Batch(ids, ids, ids % 2)


def both(x, y):
    return {"x": {"h": x, "logits": x}, "y": {"h": y, "logits": y}}


@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([(10, 4), (45, 1), (45, 7), (90, 64)]))
def test_batching_never_changes_a_score_or_its_interval(seed, shape):
    rows, size = shape
    x, y = related(seed, rows, (3, 3))
    subjects = {
        name: Subject.of(Arrays(name, value, Source(value), Notes()))
        for name, value in both(x + 1e4, y).items()
    }
    work = plan(subjects, choose_all(BUILT_IN), "all", "all", intervals=True, floors=False)
    pieces, whole = (
        run(Opened(subjects, InBatches(rows, each)), work, Settings(10**9, sample=40)).tables[
            "similarity"
        ]
        for each in (size, rows)
    )
    assert whole["value"].notna().sum() > 28
    pd.testing.assert_frame_equal(pieces, whole, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["cka", "cca", "size_shape_distance", "kappa"])
def test_an_interval_is_the_jackknife_over_whole_groups(name):
    x, y = related(rows=1200)
    groups = np.sort(np.random.default_rng(0).integers(400, size=1200))
    blocks = jackknife.assign(pd.factorize(groups)[0], 20, seed=0)
    left_out = np.array(
        [
            score(x[kept], y[kept], name) / kept.mean() ** BUILT_IN[name].grows
            for kept in (blocks != block for block in range(20))
        ]
    )
    pseudo = 20 * score(x, y, name) - 19 * left_out
    expected = stats.t.interval(0.95, 19, pseudo.mean(), stats.sem(pseudo))
    cell = tl.compare(both(x, y), name, groups=[f"s{g}" for g in groups]).table.iloc[0]
    assert (cell["low"], cell["high"]) == pytest.approx(expected)


def test_a_unit_that_fires_in_one_group_only_does_not_spoil_the_interval():
    x, y = related(rows=2000)
    sparse = np.column_stack([x, np.arange(2000) == 5])
    plain, cell = (tl.compare({"x": each, "y": y}, "cca").table.iloc[0] for each in (x, sparse))
    assert (cell["low"], cell["high"]) == pytest.approx((plain["low"], plain["high"]), abs=0.02)


def test_which_measures_get_intervals():
    def given_for(intervals):
        table = tl.compare(both(*related()), ["cka", "rsa", "kappa"], intervals=intervals).table
        return list(table.dropna(subset="low")["measure"])

    assert given_for(True) == ["cka", "kappa"]
    assert given_for("all") == ["cka", "rsa", "kappa"]
    assert given_for(False) == []


def test_an_interval_that_would_not_cover_is_left_empty_with_its_reason():
    def note(x, y, measure="procrustes", **options):
        (cell,) = tl.compare({"x": x, "y": y}, measure, **options).table.head(1).itertuples()
        assert np.isnan([cell.low, cell.high]).all() == bool(cell.note)
        return cell.note

    x, y = related(rows=1200)
    assert note(x, y) == ""
    assert "fewer than 240 groups" in note(x, y, groups=np.arange(1200) // 20)
    assert "near 0" in note(x, related(seed=1, rows=1200)[1])
    assert "fewer than 20 groups" in note(x, y, "cka", groups=np.arange(1200) // 400)
    assert "a few large groups" in note(x, y, "cka", groups=np.maximum(np.arange(1200), 1000))
    x, noise = np.random.default_rng(0).standard_normal((2, 200, 768))
    assert "bias is larger" in note(x, x + noise, "cka")
    cell = tl.compare({"x": x, "y": x + noise}).table.iloc[0]
    assert cell["low"] < 0.5 < cell["high"]


def test_the_floor_is_what_a_real_shuffle_gives_even_for_rows_sorted_by_class():
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(4), 10_000)
    x, y = (4 * np.eye(4)[classes] + rng.standard_normal((40_000, 4)) for _ in range(2))
    names = ["cka", "procrustes", "mutual_knn", "same_prediction"]
    table = tl.compare(both(x, y), names, sample=400).table
    shuffled = [score(x, rng.permutation(y), name, sample=400) for name in names]
    assert list(table["floor"]) == pytest.approx(shuffled, abs=0.015)
    assert (table["value"] > 3 * table["floor"]).all()


@pytest.mark.parametrize("megabytes", [12, 3])
def test_a_tight_budget_holds_and_gives_the_same_table(megabytes):
    rng = np.random.default_rng(0)
    subjects = {
        name: dict(zip("uvw", rng.standard_normal((3, 900, 64)), strict=True)) for name in "ab"
    }
    roomy = tl.compare(subjects, ["cka", "procrustes"], floors=False).table
    tracemalloc.start()
    tight = tl.compare(subjects, ["cka", "procrustes"], floors=False, memory=f"{megabytes}MB").table
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pd.testing.assert_frame_equal(tight, roomy)
    assert peak < 1.25 * megabytes * 1e6


def test_a_pair_that_cannot_fit_is_refused():
    with pytest.raises(tl.InputError, match=r"needs about .* the budget is 5 kB"):
        tl.compare(both(*related()), memory="5 kB")


def test_each_layer_is_decomposed_once_for_the_whole_population(monkeypatch):
    calls, real = [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda x: calls.append(x) or real(x))
    subjects = {f"m{seed}": related(seed)[0] for seed in range(6)}
    tl.compare(subjects, ["cka", "cca", "pwcca", "regression_r2"], intervals=False)
    assert len(calls) == 6


def test_the_interval_of_a_tiny_gap_in_accuracy_does_not_collapse():
    for seed in range(30):
        a, b = np.random.default_rng(seed).standard_normal((2, 400, 2))
        cell = tl.compare({"a": a, "b": b}, "accuracy_gap", labels=[0] * 400).table.iloc[0]
        assert cell["high"] > cell["value"] + 0.02
