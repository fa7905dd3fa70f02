"""Rounding never makes a false statement: what is shown compares as the true numbers do."""

import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from twinlens.lens.report.check_digits import ScoreWriter
from twinlens.lens.report.check_verdict import requirements_verdict
from twinlens.lens.report.digits import number, percent
from twinlens.support.numerals import in_full, whole_percent

NUMBER = r"\d[\d.]*(?:e[-+]\d+)?"


def read(text):
    return Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def side(a, b):
    return int(a > b) - int(a < b)


def near_misses(seed, count=300):
    """Limits with few digits or many, each with a score on it or very close to either side."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        small = rng.uniform(1, 9) * 10.0 ** -rng.integers(1, 8)
        small = float(f"{small:.{rng.integers(1, 16)}g}")
        limit = small if rng.random() < 0.5 else 1 - small
        gap = rng.choice([-1, 0, 1]) * small * 10 ** -rng.uniform(1, 12)
        yield limit, float(limit + gap)


@pytest.mark.parametrize("measure", ["kl_divergence", "same_prediction"])
def test_a_score_is_shown_on_its_own_side_of_the_limit_of_0_and_of_1(measure):
    for limit, value in near_misses(0):
        writer = ScoreWriter({measure: [limit]})
        places = writer.decimal_places(measure, [value])
        texts = writer.score(measure, value), writer.like_its_limit(measure, value)
        for shown in map(read, [*texts, f"{value:.{places}f}"]):
            assert side(shown, read(in_full(limit))) == side(value, limit)
            assert 0 < shown < 1
            assert float(shown) == pytest.approx(value, rel=0.06, abs=0.0005)


@pytest.mark.parametrize("measure", ["relative_error", "accuracy"])
def test_two_scores_look_equal_only_if_they_are(measure):
    for a, b in near_misses(1):
        assert side(*map(read, ScoreWriter().scores(measure, [a, b]))) == side(a, b)


def test_a_verdict_shows_why_it_is_so():
    for limit, value in near_misses(2):
        if value == limit:
            continue
        relation = "<=" if value > limit else ">="
        row = {"requirement": f"cosine{relation}{limit}", "measure": "cosine", "outcome": "fails"}
        row |= {"value": value, "bound": value, "limit": limit}
        row |= {"component": "e", "split": "", "note": ""}
        writer = ScoreWriter.for_requirements(pd.DataFrame([row]))
        shown = re.findall(NUMBER, requirements_verdict([row], "e", writer))
        assert side(*(read(text.rstrip(".")) for text in shown)) == side(value, limit)


def test_a_share_is_all_or_none_only_if_it_is():
    for total in (10 ** np.random.default_rng(3).uniform(0.5, 10, 200)).astype(int):
        for count in (0, 1, total - 1, total):
            share = count / total
            for shown in map(read, [percent(share), number(share)]):
                assert (shown == 0, shown == 1) == (count == 0, count == total)
            rough = whole_percent(share)
            assert (rough == "0%", rough == "100%") == (count == 0, count == total)


def test_no_digits_are_added_without_need():
    writer = ScoreWriter({"kl_divergence": [0.05], "same_prediction": [0.9]})
    assert writer.score("kl_divergence", 0.044623) == "0.0446"
    assert writer.score("kl_divergence", 0.0500041) == "0.050004"
    assert writer.score("same_prediction", 0.83377) == "83.4%"
    assert writer.score("same_prediction", 0.89996) == "89.996%"


def test_candidates_either_side_of_a_limit_or_of_nearly_one_size_are_told_apart():
    class Shifted:
        def __init__(self, shift, size):
            self.info, self._shift = tl.ModelInfo(weight_bytes=size, outputs="values"), shift

        def run(self, batch, record, edit):
            return {"logits": batch.inputs + self._shift}

    candidates = {"under": Shifted(0.249999, 4001), "over": Shifted(0.250001, 4002)}
    inputs = np.random.default_rng(4).standard_normal((100, 2))
    results = tl.check(Shifted(0, 1), candidates, inputs, require="rms_difference<=0.25")
    table = results._account.table()
    under, over = (read(text.split()[0]) for text in table["rms_difference"])
    assert under < 0.25 < over
    assert list(table["Size"]) == ["4,001 bytes", "4,002 bytes"]
