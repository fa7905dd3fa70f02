"""What is said of a comparison follows its scores."""

import re

import numpy as np
import pytest

import twinlens as tl
from twinlens.lens.report.digits import number, percent
from twinlens.lens.report.matches import best_matches

X, Y = np.random.default_rng(0).standard_normal((2, 200, 4))


def noisy(*sizes):
    return {f"l{place}": X + size * Y for place, size in enumerate(sizes)}


@pytest.mark.parametrize("measure", ["cka", "procrustes_distance"])
def test_it_names_the_least_alike_layer_and_the_steepest_fall(measure):
    result = tl.compare({"a": noisy(0, 0, 0, 0, 0), "b": noisy(0.1, 0.2, 1.2, 1.5, 1)}, measure)
    assert f"least alike at l3 ({tl.score(X, X + 1.5 * Y, measure):.3f})" in result.summary
    assert "falls fastest from l1 to l2" in result.summary


def test_layers_that_only_grow_alike_have_no_fall():
    assert "falls" not in tl.compare({"a": noisy(0, 0, 0), "b": noisy(2, 1, 0.5)}).summary


def test_nearly_identical_layers_are_told_apart():
    result = tl.compare({"a": noisy(0, 0), "b": noisy(1e-4, 1e-3)}, "cka")
    least, most = map(float, re.findall(r"\((\d\.\d+)\)", result.summary))
    assert 1 - least == pytest.approx(1 - tl.score(X, X + 1e-3 * Y, "cka"), rel=0.05)
    assert 1 - most == pytest.approx(1 - tl.score(X, X + 1e-4 * Y, "cka"), rel=0.05)
    assert [number(1 - 1e-15), number(0.5), percent(0.0002)] == ["1.000", "0.500", "0.020%"]


def test_every_measure_is_covered():
    names = ["cka", "pwcca", "rsa", "kappa", "jensen_shannon"]
    a, b = (noisy(size, 2 * size) | {"logits": X + size * Y} for size in (0, 1))
    assert all(name in tl.compare({"a": a, "b": b}, names).summary for name in names)


@pytest.mark.parametrize("components", ["depth", "all"])
@pytest.mark.parametrize("order", [1, -1])
def test_only_a_layer_that_met_several_has_a_best_match(components, order):
    subjects = [("short", noisy(0, 0.5)), ("deep", noisy(0.1, 0.2, 0.4, 3))][::order]
    result = tl.compare(dict(subjects), "cka", components=components)
    chose = components == "all"
    assert ("best match" in result.summary) == chose
    assert ("Best match" in best_matches(result.table, result._measures)) == chose
    assert ("matches" in [part["name"] for part in result._page().explorer["parts"]]) == chose
    assert ("deep is least like short at l3" in result.summary) == chose


def test_the_title_gives_similarity_and_disagreement():
    outputs = np.eye(2)[np.arange(200) % 2]
    flipped = np.concatenate([outputs[:50, ::-1], outputs[50:]])
    result = tl.compare({"a": {"l": X, "logits": outputs}, "b": {"l": X + Y, "logits": flipped}})
    assert result._page().title == (
        "a and b have matching layers with a similarity (cka_debiased) of "
        f"{tl.score(X, X + Y):.3f}, "
        "and disagree on 25.0% of predictions"
    )


def test_a_saved_page_still_says_where_its_subjects_came_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("first.npy", X)
    tl.compare({"a": "first.npy", "b": Y}).save("out")
    said = "A comparison of a (first.npy) and b, on 200 rows from the same inputs."
    assert tl.load("out")._page().subtitle == said


def test_too_few_subjects_get_no_ranking():
    subjects = {f"m{n}": {"l": X + n * Y, "logits": X + n * Y} for n in range(4)}
    page = tl.compare(subjects, ["cka", "same_prediction"], intervals=False)._page()
    assert "takes 5 subjects" in page.findings[-1]
    assert not any(figure.in_page for figure in page.figures)


def test_plain_cka_is_in_the_summary_only_if_it_was_asked_for():
    subjects = dict(
        zip("ab", np.random.default_rng(0).standard_normal((2, 100, 2048)), strict=True)
    )
    assert "0.95" not in tl.compare(subjects).summary
    assert "0.95" in tl.compare(subjects, ["cka_debiased", "cka"]).summary
