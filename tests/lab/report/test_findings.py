"""The sentences follow the tables, whichever way those fall."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import vl_convert

import twinlens as tl
from tests.lab.report.tables import made_up, with_settings, with_tables
from twinlens.lab.report.answer import answer, headline
from twinlens.lab.report.claim_listings import claim_listings
from twinlens.lab.report.findings import findings
from twinlens.lab.report.role_figures import leaderboard
from twinlens.lab.report.study_introduction import opening, subtitle
from twinlens.lab.report.study_page import study_page
from twinlens.lab.report.wording import component_in_words
from twinlens.lab.tasks.outline import worked_example
from twinlens.support.manifest import read_manifest

PUBLISHED = Path(__file__).parents[3] / "docs/reproduction"


@pytest.fixture(scope="module")
def study():
    return made_up(1)


@pytest.mark.parametrize(
    ("slope", "verdict", "trend"),
    [
        (1, "more similar representations also behave more alike.", "it rises as width grows. Fr"),
        (-1, "more similar representations behave less alike.", "it falls"),
        (0, "This run leaves open whether", "it stays level"),
    ],
)
def test_the_answer_follows_the_data(slope, verdict, trend):
    study = made_up(slope)
    assert verdict in answer(study)[-1]
    learning, seeds, *_ = findings(study)
    assert learning.startswith("8 of the 16 trained models learned the task")
    assert "mean accuracy is 79.0% and 99.0% for widths 16 and 32" in learning
    assert trend in seeds


def test_a_correlation_whose_interval_holds_zero_is_not_claimed(study):
    unsure = with_tables(study, link=study["link"].assign(low=-0.1))
    assert answer(unsure)[-1].startswith("This run is too small to settle")


def test_the_answers_numbers_are_those_of_seeds_that_learned(study):
    scores = study["similarity"]
    wide = scores[scores["model_a"].map(study.models["width"]) == 32]
    cka, same = wide.groupby("measure")["value"].mean()
    said = answer(study)[0]
    assert "two models that learned the task" in said
    assert f"similarity (CKA) is {cka:.2f}. They disagree on {1 - same:.1%} of" in said

    assert headline(study).endswith(f"of {cka:.2f}, and disagree on {1 - same:.1%} of predictions")

    guessing = with_tables(study, accuracy=study["accuracy"].assign(accuracy=0.5))
    assert answer(guessing)[0].endswith("may just be guessing.")
    assert "None of them learned the task" in subtitle(guessing)


def test_the_opening_says_what_was_done(study):
    assert opening(study)[0].example == "Given: [ ( ) ( )    Target: ]"
    assert subtitle(study).endswith(
        "16 Transformers for 9 steps (widths 16 and 32), with 8 seeds of each. "
        "8 of them learned the task."
    )


def test_a_run_with_nothing_finished_claims_nothing(study):
    bare = replace(study, tables={"models": study["models"].assign(state="waiting")})
    assert "learned" not in subtitle(bare)
    assert headline(bare).startswith("No two")
    assert [said[:20] for said in answer(bare)] == ["This run cannot test"]
    assert not findings(bare)


def test_scores_from_before_the_last_step_give_no_answer(study):
    early = with_tables(study, similarity=study["similarity"].assign(step_a=5, step_b=5))
    assert [said[:20] for said in answer(early)] == ["This run cannot test"]


def test_the_answer_says_what_a_swept_setting_did():
    swept = made_up(1, swept=True)
    first = answer(swept)[0]
    assert first.startswith("With dropout at 0.5 in place of 0, on unseen depths, agreement")
    assert "between seeds rises from 50.0% to 69.8% (95% interval of the change" in first
    assert "accuracy rises from 50.0% to 70.0%;" in first
    assert "while agreement counts them all" in first
    assert answer(swept)[0].endswith("These means include models that did not learn the task.")
    assert "(95% interval of the change +20.0 to +20.0 points)" in findings(swept)[1]
    for low, doubt in ((-0.1, "which may be chance"), (np.nan, "too few seeds")):
        said = answer(with_tables(swept, effects=swept["effects"].assign(low=low)))[0]
        assert said.count(doubt) == 3
        assert "rises" not in said


def test_names_and_examples_in_words():
    assert component_in_words("encoder.layer7.query") == "encoder layer 7's queries"
    assert component_in_words("layer1.mine") == "the activations named layer1.mine"
    long = worked_example(["a"] * 500 + ["=>"], ["b"] * 500)
    assert "a =>    Target: b" in long
    assert len(long) < 150


def test_every_chart_is_valid(tiny_run):
    tables, manifest = tl.load(tiny_run).tables, read_manifest(tiny_run)
    for figure in study_page(tables, manifest).figures:
        figure.chart.to_dict(validate=True)


@pytest.mark.slow
def test_any_table_but_the_models_may_be_absent(tiny_run):
    tables, manifest = tl.load(tiny_run).tables, read_manifest(tiny_run)
    for absent in tables.keys() - {"models"}:
        fewer = {name: table.assign(extra=1) for name, table in tables.items() if name != absent}
        assert study_page(fewer, manifest).figures


@pytest.mark.parametrize("shuffled", [True, False])
def test_a_legend_names_only_the_baselines_that_were_scored(tiny_run, shuffled):
    tables = tl.load(tiny_run).tables
    if not shuffled:
        tables["similarity"] = tables["similarity"].assign(floor=np.nan)
    figures = {each.name: each for each in study_page(tables, read_manifest(tiny_run)).figures}
    drawn = vl_convert.vegalite_to_svg(figures["similarity_by_width"].chart.to_dict())
    assert ">Untrained networks<" in drawn
    assert (">Shuffled baseline<" in drawn) == shuffled


def test_a_test_that_could_not_pass_gives_no_verdict(tiny_run):
    page = study_page(tl.load(tiny_run).tables, read_manifest(tiny_run))
    assert page.answer[-1].startswith("This run has too few seeds to test")


@pytest.mark.parametrize("models", [19, 20])
def test_measures_are_ranked_only_with_enough_models(study, models):
    table = pd.read_csv(PUBLISHED / "population/leaderboard.csv").fillna({"component": ""})
    ranked = with_tables(study, leaderboard=table.assign(models=models))
    assert len(list(leaderboard(ranked))) == (models == 20)
    assert ("A ranking needs 20 models" in findings(ranked)[-1]) == (models == 19)


def test_a_verdict_is_in_plain_words_beside_the_budget(study):
    claims = pd.read_csv(PUBLISHED / "long/claims.csv")
    run = with_settings(with_tables(study, claims=claims), PUBLISHED / "long/study.toml")
    assert answer(run)[-1].endswith(
        "1/62 of the paper's training budget. Of the 8 claims of Friedman et al. (2023), "
        "1 is supported, 2 are contradicted and 5 are inconclusive."
    )
    (verdicts,), _ = claim_listings(run)
    agreement = verdicts.table[claims["claim"] == "agreement_falls_with_width"].iloc[0]
    assert str(agreement["Verdict here"]) == "contradicted"
    weakest = agreement["The weakest evidence for it"]
    assert "rose by 0.117 (-0.007 to 0.240). The claim needs a fall" in weakest


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        (["cka", "pwcca"], "The Procrustes of the first layer's keys is"),
        (["cka", "pwcca", "procrustes"], "finished. The share of predictions that agree"),
    ],
)
def test_the_report_leads_with_the_measures_that_the_last_step_has(tiny_run, dropped, expected):
    tables = tl.load(tiny_run).tables
    tables["similarity"] = tables["similarity"].query("step_a != 150 or measure not in @dropped")
    page = study_page(tables, read_manifest(tiny_run))
    assert any(expected in sentence for sentence in page.findings)
    assert "similarity_over_training" in [figure.name for figure in page.figures]
