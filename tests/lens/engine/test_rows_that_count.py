"""Padding, repeats and rows that are not scored never pass for agreement."""

import pickle

import numpy as np
import pytest

import twinlens as tl
from tests.lens.check.models import TEXTS, rounded, tiny
from tests.lens.sources.samples import TOKENIZER


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def first_row(a, b, measure, **options):
    return tl.compare({"a": a, "b": b}, measure, **options).table.iloc[0]


@pytest.mark.parametrize("filler", [-100, 0])
@pytest.mark.parametrize("measure", ["same_prediction", "kl_divergence", "error_consistency"])
def test_padded_outputs_score_as_the_real_rows_alone(rng, measure, filler):
    a, b = rng.standard_normal((2, 600, 7))
    real, labels = rng.random(600) < 0.6, rng.integers(7, size=600)
    a[~real], b[~real], labels[~real] = filler, filler, -100
    padded = first_row({"logits": a}, {"logits": b}, measure, labels=labels)
    alone = first_row({"logits": a[real]}, {"logits": b[real]}, measure, labels=labels[real])
    assert (padded["value"], padded["rows"]) == (pytest.approx(alone["value"]), real.sum())


def test_so_do_padded_classes_and_padding_on_one_side_is_asked_about(rng):
    a, b = rng.integers(5, size=(2, 300))
    a[200:] = b[200:] = -100
    pair = [tl.subject(x, outputs="classes") for x in (a, b)]
    assert first_row(*pair, "same_prediction")["value"] == np.mean(a[:200] == b[:200])
    a, b = rng.standard_normal((2, 50, 3))
    b[9] = -100
    with pytest.raises(tl.InputError, match="Row 9 of b/logits is all -100"):
        first_row({"logits": a}, {"logits": b}, "same_prediction")


@pytest.mark.parametrize("measure", ["mutual_knn", "cknna", "rsa", "distance_correlation"])
@pytest.mark.parametrize("groups", [None, np.arange(720) % 7])
def test_a_measure_on_pairs_of_rows_takes_each_example_once(rng, measure, groups):
    a, b = rng.standard_normal((2, 60, 8))
    repeated = first_row(np.tile(a, (12, 1)), np.tile(b, (12, 1)), measure, groups=groups)
    assert repeated["value"] == pytest.approx(first_row(a, b, measure)["value"])
    assert (repeated["rows"], repeated["note"]) == (60, "")


def test_repeats_do_not_narrow_an_interval_of_outputs(rng):
    def width(a, b, **options):
        row = first_row(a, b, "same_prediction", **options)
        return row["high"] - row["low"]

    a, b = rng.standard_normal((2, 100, 3))
    saved = [{"logits": np.tile(x, (25, 1))} for x in (a, b)]
    assert width(*saved) == pytest.approx(width({"logits": a}, {"logits": b}))
    models = [tl.subject(lambda x, n=n: 1 * (x[:, n] > 0), outputs="classes") for n in (0, 1)]
    assert width(*models, inputs=np.tile(a, (25, 1))) == pytest.approx(width(*models, inputs=a))


def test_coarse_outputs_that_coincide_are_no_repeats(rng):
    votes = rng.integers(1, 5, size=(2, 500, 1)) / 5
    a, b = ({"logits": np.hstack([x, 1 - x])} for x in votes)
    assert "repeats" not in tl.compare({"a": a, "b": b}, "same_prediction").readings["a"]


@pytest.mark.parametrize(
    ("family", "options"), [("BertForMaskedLM", {}), ("LlamaForCausalLM", {"prefix": "the old "})]
)
def test_a_capture_keeps_its_rows_in_any_container(tmp_path, family, options):
    model = tiny(family)
    live = {
        name: tl.subject(each, tokenizer=TOKENIZER, **options)
        for name, each in {"a": model, "b": rounded(model, 3)}.items()
    }
    columns, measures = ["value", "low", "high", "rows"], ["cka_debiased", "same_prediction"]
    right = tl.compare(live, measures, inputs=TEXTS).table[columns]
    captures = {name: tl.capture(each, TEXTS) for name, each in live.items()}
    for container in (dict, lambda x: x.copy(), lambda x: pickle.loads(pickle.dumps(x))):
        found = tl.compare({name: container(x) for name, x in captures.items()}, measures)
        np.testing.assert_allclose(found.table[columns], right, atol=1e-5)
    for name, captured in captures.items():
        np.savez(tmp_path / f"{name}.npz", **captured)
    saved = first_row(tmp_path / "a.npz", tmp_path / "b.npz", "same_prediction")
    assert list(saved[["value", "rows"]]) == pytest.approx(list(right.iloc[-1][["value", "rows"]]))
