"""Tables of distances and of inner products, and layers far wider than they are long."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import pdist, squareform

import twinlens as tl
from tests.command import twinlens
from tests.lens.measures.cases import BUILT_IN, INSIDE, related, score

X, Y = related(rows=40, widths=(5, 4))
TABLES = {"distances": pdist, "gram": lambda x: x @ x.T}
OF_FEATURES = {"pwcca", "eigenspace_overlap", "hard_match", "soft_match", "permutation_distance"}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("precision", [np.float64, np.float32])
def test_a_measure_gives_what_it_gives_on_the_activations_or_says_why_not(kind, precision):
    names = [name for name in INSIDE if name != "rsa" and BUILT_IN[name].needs != "paired"]
    subjects = {"x": tl.subject(precision(TABLES[kind](X)), kind=kind), "y": Y}
    table = tl.compare(subjects, names, intervals=False).table.drop_duplicates("measure")
    for row in table.itertuples():
        of_angles = kind == "distances" and "translation" not in BUILT_IN[row.measure].invariant_to
        if row.measure in OF_FEATURES or of_angles:
            assert np.isnan(row.value)
            assert row.note.startswith("x/activations is")
        else:
            expected = pytest.approx(score(X, Y, row.measure), abs=1e-5)
            assert (row.measure, row.value) == (row.measure, expected)
            assert "Euclidean" not in row.note


def test_rsa_takes_a_table_as_it_is_and_the_others_say_that_it_is_not_euclidean():
    a, b = pdist(X, "cityblock") ** 2, pdist(Y, "cosine")
    subjects = {
        "a": tl.subject(a, kind="distances"),
        "b": tl.subject(squareform(b), kind="distances"),
    }
    table = tl.compare(subjects, ["rsa", "rsa:method=pearson", "cka"]).table
    expected = [stats.spearmanr(a, b).statistic, stats.pearsonr(a, b).statistic]
    assert list(table["value"][:2]) == pytest.approx(expected)
    assert ["not Euclidean" in note for note in table["note"]] == [False, False, True]
    assert tl.score(subjects["b"], Y, "rsa", distance="cosine") == pytest.approx(1)
    assert tl.score(tl.subject(np.corrcoef(X), kind="gram"), X, "rsa") == pytest.approx(1)


def test_labelled_tables_are_lined_up_and_one_without_its_kind_is_asked_about(tmp_path):
    names, order = (
        pd.Index(map("item {}".format, range(40))),
        np.random.default_rng(0).permutation(40),
    )
    pd.DataFrame(squareform(pdist(X)), names, names).to_csv(tmp_path / "a.csv")
    shuffled = pd.DataFrame(squareform(pdist(Y)), names, names).iloc[order, order]
    shuffled.to_csv(tmp_path / "b.csv", index=False)
    shown = twinlens("compare", "a.csv", "b.csv", "--kind", "distances", cwd=tmp_path).stdout
    assert f"{score(X, Y, 'rsa', distance='euclidean'):.4f}" in shown
    for given in (tmp_path / "a.csv", pdist(X), np.stack([squareform(pdist(X))] * 3)):
        with pytest.raises(tl.InputError, match="--kind distances"):
            tl.compare({"a": given, "b": given})
    with pytest.raises(tl.InputError, match="--kind gram"):
        tl.score(X @ X.T, X)
    confirmed = tl.subject(X @ X.T, feature_column="*")
    assert np.array_equal(tl.capture(confirmed)["activations"], X @ X.T)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (X, "takes a square table or SciPy's condensed vector"),
        (np.ones(11), "takes a square table"),
        (np.triu(squareform(pdist(X))), "not symmetric"),
        (np.corrcoef(X), "pass kind='gram'"),
        (np.where(pdist(X) == pdist(X)[1], np.nan, pdist(X)), "no value for items 0 and 2"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(tl.InputError, match=message):
        tl.compare({"a": tl.subject(table, kind="distances"), "b": Y})


def test_the_noise_ceiling_matches_rsatoolbox():
    """Its `boot_noise_ceiling`, in version 0.3.2."""
    people = np.array(
        [pdist(X + noise) for noise in np.random.default_rng(0).normal(size=(5, 40, 5))]
    )
    subjects = {"people": tl.subject(people, kind="distances"), "model": X}
    result = tl.compare(subjects, ["rsa", "rsa:method=pearson"])
    assert list(result.table["component_a"].unique()) == list("01234")
    np.testing.assert_allclose(
        result.noise_ceiling[["lower", "upper"]],
        [[0.569850957, 0.7357486067], [0.5972744154, 0.7529008693]],
        atol=1e-9,
    )
    assert "noise ceiling for rsa is" in result.summary

    squares, ids = np.array(list(map(squareform, people))), np.arange(40) + 7
    for saved in (people.T, {"t": squares, "ids": ids}, np.moveaxis(squares, 0, -1)):
        people = tl.subject(saved, kind="distances", ignore_column="ids")
        again = tl.compare(subjects | {"people": people})
        assert again.noise_ceiling["lower"][0] == result.noise_ceiling["lower"][0]


def test_the_ceiling_of_inner_products_is_of_the_distance_that_was_asked_for():
    layers = X + np.random.default_rng(0).normal(size=(3, 40, 5))
    given = {"gram": [x @ x.T for x in layers], "distances": [pdist(x, "cosine") for x in layers]}
    subjects = {kind: tl.subject(tables, kind=kind) for kind, tables in given.items()}
    first, second = tl.compare(subjects, "rsa:distance=cosine").noise_ceiling["lower"]
    assert first == pytest.approx(second)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_a_wide_layer_is_narrowed_without_changing_a_score(scale):
    rng = np.random.default_rng(0)
    x = np.vstack([X[:30], np.tile(X[30], (10, 1))])
    turn = np.linalg.qr(rng.standard_normal((3000, 5))).Q.T
    measures = ["cka", "cka_debiased", "procrustes", "svcca", "aligned_cosine"]
    narrow, wide, run = (
        tl.compare({"x": each, "y": other}, measures, **options)
        for each, other, options in (
            (x + 100, Y, {}),
            (scale * (x + 100) @ turn, Y, {}),
            (
                lambda rows: scale * (x[rows] + 100) @ turn,
                lambda rows: Y[rows],
                {"inputs": np.arange(40)},
            ),
        )
    )
    for result in (wide, run):
        columns = ["value", "low", "high"]
        np.testing.assert_allclose(result.table[columns], narrow.table[columns], atol=1e-7)
