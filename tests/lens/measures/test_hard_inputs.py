"""Inputs on which other tools go wrong."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import twinlens as tl
from tests.lens.measures.cases import BUILT_IN, CCA_FAMILY, INSIDE, related, rotation, score

X, Y = related(rows=200, widths=(8, 8))


def perfect(name, scale=1.0):
    distance = BUILT_IN[name].direction == "distance"
    in_own_units = distance and np.isinf(BUILT_IN[name].range[1])
    return pytest.approx(0 if distance else 1, abs=1e-5 * (scale if in_own_units else 1))


@pytest.mark.parametrize("name", INSIDE)
def test_extreme_scales_against_themselves(name):
    for x in (X.astype(np.float32) * 1e10, X.astype(np.float16) * 100, X.astype(np.float32) / 1e25):
        assert score(x, x, name) == perfect(name, scale=max(1, float(np.abs(x).max())))


@pytest.mark.parametrize(
    "name",
    [n for n in INSIDE if {"rotation", "scaling", "translation"} <= set(BUILT_IN[n].invariant_to)],
)
def test_a_rotated_copy_with_a_huge_offset(name):
    assert score(X, 3 * X @ rotation(8) + 1e6, name) == perfect(name)


@pytest.mark.parametrize("name", sorted(set(INSIDE) - {"eigenspace_overlap"}))
def test_dead_and_dependent_columns_against_themselves(name):
    low_rank = (X @ np.random.default_rng(0).standard_normal((8, 32))).astype(np.float32)
    for x in (np.column_stack([X[:, :7], np.full(200, 0.1)]), low_rank):
        assert score(x, x, name) == perfect(name, scale=10)


@pytest.mark.parametrize("name", ["cca", "cca_r2", "gulp_distance", "hard_match", "soft_match"])
def test_the_units_of_a_column_do_not_matter(name):
    assert score(X * np.geomspace(1e-6, 1e6, 8), Y, name) == pytest.approx(score(X, Y, name))


def test_nor_do_they_in_a_wide_layer():
    wide = X[:30, :4] @ np.random.default_rng(0).standard_normal((4, 60))
    rescaled = wide * np.r_[1e6, np.full(59, 1e-6)]
    assert score(rescaled, Y[:30], "cca") == pytest.approx(score(X[:30, :4], Y[:30], "cca"))


@pytest.mark.parametrize("name", CCA_FAMILY)
def test_cca_is_undefined_when_features_outnumber_rows(name):
    with pytest.raises(tl.InputError, match="every canonical correlation would be 1"):
        score(*np.random.default_rng(0).standard_normal((2, 10, 50)), name)


def test_wide_noise_looks_alike_unless_debiased():
    x, y = np.random.default_rng(0).standard_normal((2, 20, 1000))
    with pytest.warns(tl.ScoreWarning, match="1,000 features but only 20 rows.*cka_debiased"):
        assert tl.score(x, y, "cka") == pytest.approx(0.98, abs=0.01)
    assert abs(score(x, y, "cka_debiased")) < 0.15


def test_debiased_cka_is_not_clipped_at_zero():
    assert score([0, 1, 2, 3], [0, 1, 1, 0], "cka_debiased") == pytest.approx(-0.6934, abs=1e-4)


def test_a_constant_layer_empties_only_its_own_cells():
    result = tl.compare({"a": {"good": X, "flat": np.full((200, 8), 0.1)}, "b": Y}, INSIDE)
    flat = (result.table["component_a"] == "flat") | (result.table["component_b"] == "flat")
    assert (result.table["value"].isna() == flat).all()
    assert set(result.table["note"][flat]) == {"a/flat is constant"}
    assert any("a/flat is constant" in warning for warning in result.warnings)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_named_by_its_row(name, bad):
    y = Y.copy()
    y[137, 2] = bad
    with pytest.raises(tl.InputError, match=r"Row 137 of y.* holds NaN or infinity"):
        score(X, y, name)


def test_a_class_can_be_ruled_out_with_minus_infinity():
    ruled_out = [np.column_stack([each, np.full(200, -np.inf)]) for each in (X, Y)]
    assert score(*ruled_out, "jensen_shannon") == pytest.approx(score(X, Y, "jensen_shannon"))


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("rsa", 0.1, "row 137 of x is constant"),
        ("mutual_knn", 0, "row 137 of x is all zeros"),
        ("aligned_cosine", 0, "1 of the rows of x are all zeros"),
        ("cka", 1e80, "Row 137 of x .* beyond the limit"),
    ],
)
def test_a_row_that_leaves_a_score_undefined(name, row, message):
    x = X.copy()
    x[137] = row
    with pytest.raises(tl.InputError, match=message):
        score(x, Y, name)


def test_many_rows_need_no_square_array():
    x, y = related(rows=200_000, widths=(8, 8))
    tracemalloc.start()
    table = tl.compare({"x": x, "y": y}, INSIDE, sample=500, intervals=False).table
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6
    assert table["value"].notna().all()
    sampled = table["note"].str.endswith("on a sample of 500 of the 200,000 rows")
    assert list(sampled) == [BUILT_IN[name].needs == "rows" for name in table["measure"]]


def test_an_outlier_that_fakes_a_likeness_is_named():
    x, y = np.random.default_rng(0).standard_normal((2, 400, 16))
    assert tl.score(x, y, "cka") < 0.06  # and with no warning, since warnings are errors here
    x[7] = y[7] = 500 + np.arange(16)
    with pytest.warns(tl.ScoreWarning, match=r"from 1 of its 400 rows \(the largest: row 7\)"):
        assert tl.score(x, y, "cka") > 0.95


def test_copies_in_one_group_do_not_raise_debiased_cka():
    x, y = np.random.default_rng(0).standard_normal((2, 200, 40))
    copies = {"x": np.repeat(x, 4, axis=0), "y": np.repeat(y, 4, axis=0)}
    result = tl.compare(copies, "cka_debiased", groups=np.repeat(range(200), 4))
    assert result.table["value"][0] == pytest.approx(score(x, y, "cka_debiased"))


def test_the_axis_is_never_guessed():
    with pytest.raises(tl.InputError, match=r"\(200, 8\).*\(8, 200\).*transpose"):
        tl.score(X, Y.T)


def test_feature_maps_are_flattened():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((8, 3, 4, 4)), rng.standard_normal((8, 5, 2, 2))
    assert score(x, y, "cka") == score(x.reshape(8, -1), y.reshape(8, -1), "cka")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(bool),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).convert_dtypes(),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).bfloat16(),
        jnp.asarray,
        lambda x: jnp.asarray(x, jnp.bfloat16),
    ],
)
def test_every_kind_of_array_gives_the_same_score(convert):
    x = np.eye(X.shape[1])[X.argmax(axis=1)]
    for name in ("cka", "distance_correlation", "same_prediction"):
        assert score(convert(x), Y, name) == pytest.approx(score(x, Y, name))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (X + 1j, "real numbers"),
        ([[1, 2], [3]], "differ in length"),
        (None, "real numbers"),
        (X[:1], "2 rows or more"),
        (X[:, :0], "and a feature"),
        (pd.DataFrame(X).assign(name="n"), "not numbers: name"),
        (np.ma.masked_less(X, 0), "masked"),
    ],
)
def test_what_is_not_an_array_of_numbers_is_refused(value, message):
    with pytest.raises(tl.InputError, match=message):
        tl.score(value, Y)


def test_data_frames_are_matched_by_their_ids():
    x, y = (pd.DataFrame(each, index=[f"id{i}" for i in range(200)]) for each in (X, Y))
    assert tl.score(x, y.sample(frac=1, random_state=0)) == pytest.approx(tl.score(X, Y))
    with pytest.raises(tl.InputError, match="different ids"):
        tl.score(x, y.rename(index={"id3": "other"}))


def test_the_callers_arrays_are_never_changed():
    x, y = X.copy(), Y.copy()
    subjects = {"x": {"h": x, "logits": x}, "y": {"h": y, "logits": y}}
    tl.compare(subjects, list(BUILT_IN), labels=np.arange(200) % 8)
    assert np.array_equal(x, X)
    assert np.array_equal(y, Y)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e3), (1e15, 0), (1e-15, 0)])
def test_float32_products_of_wide_layers_move_cka_by_under_a_millionth(scale, offset):
    x, y = ((scale * z + offset).astype(np.float32) for z in related(rows=3000, widths=(400, 400)))
    exact = score(x.astype(np.float64), y.astype(np.float64), "cka")
    assert score(x, y, "cka") == pytest.approx(exact, abs=1e-6)
