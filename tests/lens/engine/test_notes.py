"""What is said beside the scores, and names that could break the saying of it."""

import numpy as np
import pytest

import twinlens as tl
from twinlens.lens import requests

X, Y = np.random.default_rng(0).standard_normal((2, 400, 8))
NAMES = ["C:\\users\\x1", "two\nlines", "a\x1b[31m", 'it\'s "so"', "__proto__", "a.b[0]", "\udc80"]


def test_a_clean_comparison_has_no_warning_and_says_how_each_subject_was_read():
    result = tl.compare({"a": {"l": X, "m": Y[:, :3]}, "b": Y.reshape(400, 2, 4)}, pool="mean")
    assert result.warnings == []
    assert result.readings == {
        "a": "400 rows of 3 to 8 features in 2 components",
        "b": "400 rows of 4 features; each row's 2 × 4 taken by pool='mean'",
    }


def test_there_is_one_warning_for_each_cause_and_the_gravest_comes_first():
    wide = {f"layer{n}": np.tile(X, 20) + n for n in range(13)}
    first, second = tl.compare({"a": wide, "b": np.ones_like(Y)}, "cka").warnings
    assert "is constant" in first
    assert "only 400 rows" in second
    assert second.endswith("a/layer5 and 7 more.")


@pytest.mark.heavy
def test_any_name_can_be_drawn_and_saved(tmp_path):
    layers = dict.fromkeys(NAMES, X) | {"logits": Y}
    for subjects in ({NAMES[0]: layers, NAMES[2]: layers}, dict.fromkeys(NAMES, X)):
        result = tl.compare(subjects, intervals=False)
        result.save(tmp_path)
        assert "\x1b" not in (tmp_path / "report.html").read_text() + repr(result)
        assert list((tmp_path / "figures").glob("*.svg"))
        assert tl.load(tmp_path).readings == result.readings
        assert set(tl.load(tmp_path).table["model_a"]) == set(result.table["model_a"])


def test_the_tables_are_saved_even_if_drawing_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(tl.Comparison, "_page", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tl.compare({"a": X, "b": Y}, "cka").save(tmp_path)
    assert tl.load(tmp_path).table["value"][0] == pytest.approx(tl.score(X, Y, "cka"))


def test_too_many_scores_are_refused_before_any_is_listed(monkeypatch):
    monkeypatch.delattr(requests, "Request")
    layers = {str(number): X[:4, :1] for number in range(150)}
    with pytest.raises(tl.InputError, match="more than 2,000,000 scores"):
        tl.compare({str(number): layers for number in range(12)})
