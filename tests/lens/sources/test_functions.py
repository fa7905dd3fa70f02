"""Functions as subjects, on real JAX and scikit-learn models; and outputs that are not scores."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import cohen_kappa_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import twinlens as tl

RNG = np.random.default_rng(0)
X = RNG.standard_normal((300, 5))
NUMBERS = (X[:, :3] + RNG.standard_normal((300, 3))).argmax(axis=1)
WORDS = np.array(["fox", "cat", "dog"])[NUMBERS]


def jax_model(seed):
    first, last = eqx.nn.MLP(5, 3, 8, 1, key=jax.random.key(seed)).layers

    def run(x):
        before = first(x)
        hidden = {"before": before, "after": (jax.nn.tanh(before),)}
        return {"block": hidden, "logits": last(hidden["after"][0])}

    return jax.jit(jax.vmap(run))


def test_a_jax_function_gives_the_scores_of_its_arrays():
    models = {"a": jax_model(0), "b": jax_model(1)}
    a, b = (model(X) for model in models.values())
    result = tl.compare(models, ["cka", "same_prediction", "stitching"], inputs=jax.numpy.array(X))
    assert result.matrix("cka", "block.after").loc["a", "b"] == pytest.approx(
        tl.score(a["block"]["after"][0], b["block"]["after"][0], "cka"), abs=1e-6
    )
    same = np.mean(a["logits"].argmax(axis=1) == b["logits"].argmax(axis=1))
    assert result.matrix("same_prediction").loc["a", "b"] == pytest.approx(same)
    assert "can only be called" in result.table.query("measure == 'stitching'")["note"].iloc[0]
    assert result.warnings == []


def test_a_function_beside_a_module_and_one_that_writes_over_its_input():
    def spoiling(x):
        x *= x
        return x

    subjects = {"spoiling": spoiling, "module": torch.nn.Sequential(torch.nn.Tanh())}
    value = tl.compare(subjects, "cka", inputs=X).table["value"][0]
    assert value == pytest.approx(tl.score(X**2, np.tanh(X), "cka"))


def test_a_function_on_texts_never_counts_its_own_padding():
    def letters(texts):
        longest = max(map(len, texts))
        return np.array([[[ord(c), 1] for c in text.ljust(longest)] for text in texts], float)

    texts = ["bddd", "bf", "bhh", "bb"]
    found = tl.capture(tl.subject(letters, pool="mean"), texts)
    assert list(found["activations"][:, 0]) == [99.5, 100, 102, 98]
    first = tl.capture(tl.subject(letters, pool="first", prefix="a"), texts)
    assert set(first["activations"][:, 0]) == {ord("a")}
    with pytest.raises(tl.InputError, match="which positions are its prefix"):
        tl.capture(tl.subject(letters, pool="mean", prefix="a"), texts)


@pytest.mark.parametrize("labels", [NUMBERS, 10 * NUMBERS - 10, WORDS], ids=["0", "any", "words"])
def test_predicted_classes_serve_every_measure_that_needs_no_more(labels):
    frame = pd.DataFrame(X).add_prefix("x")
    fitted = [
        m.fit(frame, labels) for m in (LogisticRegression(), DecisionTreeClassifier(max_depth=2))
    ]
    a, b = (model.predict(frame) for model in fitted)
    expected = [
        np.mean(a == b),
        cohen_kappa_score(a, b),
        cohen_kappa_score(a == labels, b == labels),
        abs(np.mean(a == labels) - np.mean(b == labels)),
    ]
    measures = ["same_prediction", "kappa", "error_consistency", "accuracy_gap", "jensen_shannon"]
    functions = [tl.subject(model.predict, outputs="classes") for model in fitted]
    ways = [
        (functions, {"inputs": frame}),
        ([tl.subject(each, outputs="classes") for each in (a, list(b))], {}),
        ([tl.capture(each, frame) for each in functions], {}),
    ]
    ways.append(([fitted[0].predict_proba, fitted[1].predict], {"inputs": frame}))
    if labels is not WORDS:
        ways.append(
            (
                functions,
                {
                    "inputs": [(frame[n : n + 2], labels[n : n + 2]) for n in range(0, 300, 2)],
                    "labels": None,
                },
            )
        )
    for subjects, options in ways:
        result = tl.compare(dict(enumerate(subjects)), measures, **{"labels": labels} | options)
        assert list(result.table["value"][:4]) == pytest.approx(expected)
        assert "gives classes, and this measure needs scores" in result.table["note"][4]
        worst = result.disagreements.iloc[0]
        assert worst["prediction_b"] == str(b[worst["example"]]) != worst["prediction_a"]


def test_classes_that_are_first_met_in_a_late_batch():
    a, b = np.sort(RNG.integers(40, size=(2, 20_000)))
    subjects = {
        n: tl.subject(lambda rows, x=x: x[rows], outputs="classes") for n, x in enumerate((a, b))
    }
    value = tl.compare(subjects, "kappa", inputs=np.split(np.arange(20_000), 20)).table["value"][0]
    assert value == pytest.approx(cohen_kappa_score(a, b))


def test_classes_that_can_never_agree_are_asked_about_and_values_are_no_classes():
    subjects = {
        "a": tl.subject(NUMBERS, outputs="classes"),
        "b": tl.subject(WORDS, outputs="classes"),
    }
    with pytest.raises(tl.InputError, match="so they never agree"):
        tl.compare(subjects)
    with pytest.raises(tl.InputError, match="outputs='values'"):
        tl.compare(subjects | {"b": tl.subject(X[:, 0], outputs="classes")})
    with pytest.raises(tl.InputError, match="one class for each row"):
        tl.compare(subjects | {"b": tl.subject(X, outputs="classes")})


def test_regressors_are_compared_by_concordance():
    fitted = [
        m.fit(X, 50 + X[:, 0] ** 3)
        for m in (LinearRegression(), DecisionTreeRegressor(max_depth=2))
    ]
    subjects = {n: tl.subject(m.predict, outputs="values") for n, m in enumerate(fitted)}
    a, b = (model.predict(X) for model in fitted)
    lins = 2 * np.cov(a, b, bias=True)[0, 1] / (a.var() + b.var() + (a.mean() - b.mean()) ** 2)
    (row,) = tl.compare(subjects, inputs=X).table.itertuples()
    assert (row.measure, row.value) == ("concordance", pytest.approx(lins))
    assert row.floor < row.low < row.value < row.high
    assert tl.score(a, a + 2, "concordance") == pytest.approx(a.var() / (a.var() + 2))
    assert tl.score(a, a + 2, "rms_difference") == pytest.approx(2)
    assert "gives values" in tl.compare(subjects, "kappa", inputs=X).table["note"][0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[1:], r"no array with a row for each example: for 3 examples, \(2, 5\)"),
        (lambda x: x[:10], "has 10 rows for a batch of 64 examples"),
        (lambda x: {"h": x} | ({"g": x} if len(x) > 9 else {}), "returns g only for some batches"),
        (lambda x: x[:, : 2 + (len(x) > 9)], "changes from batch to batch"),
        (lambda x: ["word"] * len(x), "outputs='classes'"),
        (lambda x: None, "nothing"),
        (lambda x: x @ x[0, :2], "failed on a batch"),
    ],
)
def test_a_function_that_misbehaves_gets_one_clear_message(function, message):
    with pytest.raises(tl.InputError, match=message):
        tl.compare({"f": function, "g": np.tanh}, inputs=X)


def test_an_estimator_is_not_a_function():
    with pytest.raises(tl.InputError, match="pass a function that runs it"):
        tl.compare({"a": LogisticRegression(), "b": X})


def test_classes_are_never_confused():
    low, high = (LogisticRegression().fit(X, NUMBERS + n).predict_proba for n in (0, 1))
    assert "different classes" in tl.compare({"a": low, "b": high}, inputs=X).summary
    a, b = (tl.subject(list(letters) * 9, outputs="classes") for letters in ("aAbB", "AaBb"))
    assert tl.score(a, b, "same_prediction") == 0


def test_a_function_is_given_opened_photos_upright_in_their_own_mode():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 4, 4), np.uint8)
    photos = [Image.fromarray(np.rot90(each)) for each in pixels]
    for photo in photos:
        photo.getexif()[0x0112] = 6
    found = tl.capture(lambda images: np.stack([np.asarray(each)[0] for each in images]), photos)
    assert np.array_equal(found["activations"], pixels[:, 0])
