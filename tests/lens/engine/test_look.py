"""With no options, the first number is right: what would spoil it is settled, and said."""

import numpy as np
import pytest
from scipy import special

import twinlens as tl
from tests.lens.measures.cases import obvious_cka, obvious_debiased, related


def values(result):
    return dict(zip(result.table["measure"], result.table["value"], strict=True))


def test_unrelated_wide_layers_do_not_look_alike():
    x, y = np.random.default_rng(0).standard_normal((2, 100, 2048))
    result = tl.compare({"a": x, "b": y})
    assert abs(tl.score(x, y)) < 0.05
    assert result.summary.startswith("By cka_debiased")
    assert values(result)["cka"] > 0.9
    assert result.warnings == []


@pytest.mark.parametrize("filler", [0, -100])
def test_rows_of_one_filler_on_both_sides_are_padding(filler):
    (x, y), real = related(rows=300), np.arange(300) % 5 > 0
    a, b = ({"h": z, "logits": z} for z in (np.where(real[:, None], z, filler) for z in (x, y)))
    result = tl.compare({"a": a, "b": b})
    clean = tl.compare({n: {"h": z[real], "logits": z[real]} for n, z in {"a": x, "b": y}.items()})
    assert values(result) == pytest.approx(values(clean))
    assert set(result.table["rows"]) == {240}
    assert "without 60 rows of padding" in result.readings["b"]


def test_rows_that_a_relu_leaves_empty_are_not_padding():
    x, y = np.random.default_rng(0).standard_normal((2, 2000, 2)).clip(0)
    assert tl.score(x, y, "cka") == pytest.approx(obvious_cka(x, y))


def test_identical_examples_form_one_group():
    x, y = np.random.default_rng(0).standard_normal((2, 60, 256))
    with pytest.warns(tl.ScoreWarning, match="identical examples in one group"):
        assert tl.score(np.tile(x, (20, 1)), np.tile(y, (20, 1))) == pytest.approx(tl.score(x, y))


def test_identical_groups_are_joined_but_groups_that_share_a_row_are_not():
    x, y = related(rows=200)
    x[::5], y[::5], groups = x[0], y[0], np.arange(200) // 5
    twice = {"x": np.tile(x, (2, 1)), "y": np.tile(y, (2, 1))}
    found = values(tl.compare(twice, groups=np.arange(400) // 5))["cka_debiased"]
    assert found == pytest.approx(obvious_debiased(x, y, groups))


def test_rows_that_are_equal_by_chance_stay_apart():
    x, y = np.eye(3)[np.random.default_rng(0).integers(3, size=(2, 300))]
    assert tl.score(x, y) == pytest.approx(obvious_debiased(x, y, np.arange(300)))


def test_identical_texts_form_one_group_for_behaviour_too():
    def model(period):
        return tl.subject(lambda texts: np.eye(2)[[len(t) // period % 2 for t in texts]])

    texts = ["x" * length for length in range(1, 41)]
    once, often = (
        tl.compare({"a": model(1), "b": model(3)}, "same_prediction", inputs=each).table
        for each in (texts, texts * 10)
    )
    assert often["high"][0] - often["low"][0] >= 0.9 * (once["high"][0] - once["low"][0])


def sequences(first):
    """Two unrelated networks, but for the size of their first position."""
    rng = np.random.default_rng(0)
    x, lift = rng.standard_normal((60, 10, 8)), np.where(np.arange(10) == 0, first, 0)[:, None]

    def model(features):
        def run(batch):
            return {"h": batch[:, :, features] + lift[: batch.shape[1]], "logits": batch[:, :, :3]}

        return run

    return {"a": model(slice(4)), "b": model(slice(4, 8))}, x


@pytest.mark.parametrize("captured", [False, True])
def test_a_first_position_that_dominates_is_left_out_of_likeness_alone(captured):
    models, x = sequences(first=100)
    options = {"inputs": x}
    if captured:
        models, options = {name: tl.capture(each, x) for name, each in models.items()}, {}
        assert len(models["a"]["h"]) == 600
    result = tl.compare(models, **options)
    rest = x[:, 1:].reshape(-1, 8)
    assert values(result)["cka"] == pytest.approx(obvious_cka(rest[:, :4], rest[:, 4:]))
    assert list(result.table["rows"]) == [540, 540, 600]
    assert "without the first position" in result.readings["a"]
    assert values(tl.compare(models, drop_first=False, **options))["cka"] > 0.99


def test_an_ordinary_first_position_stays():
    models, x = sequences(first=0.5)
    assert set(tl.compare(models, inputs=x).table["rows"]) == {600}


def test_probabilities_get_their_logarithm():
    a, b = related(rows=200)
    given = {"a": special.softmax(a, axis=1), "b": b}
    result, plain = (tl.compare(each, "kl_divergence") for each in (given, {"a": a, "b": b}))
    np.testing.assert_allclose(*(each.table[["value", "floor"]] for each in (result, plain)))
    np.testing.assert_allclose(result.disagreements["gap"], plain.disagreements["gap"])
    assert ["probabilities" in line for line in result.readings.values()] == [True, False]
    gap = np.sqrt(np.mean((given["a"] - b) ** 2))
    assert tl.score(given["a"], b, "rms_difference") == pytest.approx(gap)


@pytest.mark.slow
def test_the_first_token_of_gpt_2_does_not_decide_the_score():
    small = tl.subject("hf:distilbert/distilgpt2", layers="hidden.1")
    big = tl.subject("hf:openai-community/gpt2", layers="hidden.11")
    result = tl.compare({"small": small, "big": big}, "cka", inputs="docs/texts/plain.txt")
    assert values(result)["cka"] == pytest.approx(0.658, abs=0.002)
