"""A study's intervals and links allow for what they should."""

from pathlib import Path

import numpy as np
import pytest
import scipy

import twinlens as tl
from tests.lab.paper.test_claims import judged, made_up
from tests.lab.report.tables import made_up as made_up_sweep
from tests.lab.report.tables import with_tables
from twinlens.lab.analysis.effects import effects_table
from twinlens.lab.paper.evidence import lowest

BY_SENTENCE = Path(__file__).parents[3] / "docs/reproduction/by_sentence"


def test_a_studys_comparison_holds_width_fixed_unless_told_not_to():
    run = tl.load(BY_SENTENCE)
    held, loose = run.comparison("unseen_depth"), run.comparison("unseen_depth", hold=False)
    asked = "component == 'final' and measure == 'cka'"
    p_values = [each.links.query(asked)["p_value"].item() for each in (held, loose)]
    assert p_values == pytest.approx([0.79, 0.0027], rel=0.01)
    widths = run.tables["models"].set_index("model")["width"]
    again = tl.link(held.matrix("cka", "final"), held.matrix("same_prediction"), hold=widths)
    assert again.p_value == pytest.approx(p_values[0], abs=0.02)
    assert "with width held fixed" in held.summary
    assert "could be chance" in held.summary
    assert "still holds" in loose.summary


@pytest.mark.parametrize(("sentences", "verdict"), [(500, "inconclusive"), (20_000, "holds")])
def test_just_clearing_the_threshold_settles_nothing_on_a_small_test_set(sentences, verdict):
    tables = made_up(truth=1, noise=0.002)
    tables["accuracy"] = tables["accuracy"].assign(accuracy=0.956, sentences=sentences)
    claim = judged(tables).loc["learns_structure"]
    exact = scipy.stats.binomtest(round(0.956 * sentences), sentences).proportion_ci()
    assert claim["verdict"] == verdict
    assert (claim["low"], claim["high"]) == pytest.approx(tuple(exact), abs=1e-6)


@pytest.mark.parametrize("others", [0.95, 0.99])
def test_the_worst_models_interval_covers_its_true_accuracy(others):
    rng, widths, covered = np.random.default_rng(0), np.repeat([1, 2, 3], 4), 0
    truth = np.array([0.95, *[others] * 11])
    for _ in range(200):
        found = lowest(rng.binomial(500, truth) / 500, np.full(12, 500.0), widths)
        covered += found.low <= 0.95 <= found.high
    assert covered / 200 > 0.93


def test_a_sweeps_interval_holds_no_change_that_the_score_cannot_make():
    study = made_up_sweep(1, swept=True)
    models = study["models"].query("seed < 2")
    accuracy = study["accuracy"].query("seed < 2")
    accuracy = accuracy.assign(accuracy=np.tile([0.5, 0.5, 0.4, 0.9], 2))
    tables = {"models": models, "accuracy": accuracy, "similarity": study["similarity"][:0]}
    effect = effects_table(with_tables(study, **tables)).iloc[0]
    assert (effect["low"], effect["effect"], effect["high"]) == (-1, 0.15, 1)
