"""The rules for the paper's claims, on made-up studies and on the published ones."""

from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from benchmarks.publish import published
from twinlens.dyck.splits import EVALUATION
from twinlens.measures.choice import choose_all, declarations
from twinlens.report.study_tables import StudyTables
from twinlens.study.claims import CLAIMS
from twinlens.study.evidence import estimate
from twinlens.study.verdicts import claims_table
from twinlens.tables import tidy

STEPS = [10, 30, 100, 300, 1000]
MEASURES = declarations(choose_all(["cka", "pwcca", "procrustes", "same_prediction"]))
COMPONENTS = ["layer2.key", "layer2.query", "layer2.mlp_out", "final"]
PUBLISHED = sorted(Path(__file__).parents[2].glob("docs/reproduction/**/claims.csv"))


def made_up(truth, noise, widths=(32, 64, 128), seeds=3):
    """A study in which every claim is true if `truth` is 1, and false if it is −1.

    The first seed lies `noise` above the trend and the second as far below, by turns with width
    and step, so that every comparison is disturbed.
    """
    models = pd.DataFrame(product(widths, range(seeds)), columns=["width", "seed"])
    models["model"] = "w" + models["width"].astype(str) + "-s" + models["seed"].astype(str)
    models = models.assign(architecture="decoder", family="decoder", state="finished", steps=1000)
    rng, accuracy, scores, readings = np.random.default_rng(0), [], [], []

    def wobble(seed):
        return [1, -1, 0][seed % 3] * rng.uniform(0.5, 1.5) * rng.choice([-1, 1])

    for (width, kin), (number, step) in product(models.groupby("width"), enumerate(STEPS)):
        wide, late = np.log2(width / 64), number / 4
        for model in kin.itertuples():
            values = {
                "unseen_structure": 0.99 if noise < 0.01 else [0.951, 0.999, 0.96][model.seed % 3],
                "unseen_depth": 0.6
                + (0.1 * wide - 0.1 * truth * late)
                + noise * wobble(model.seed),
            }
            accuracy += [(model.model, step, *each) for each in values.items()]
            for component, depth in product([*COMPONENTS[:2], "layer2.attention"], (1, 9)):
                value = 0.5 + 0.3 * truth * (depth == 1) + 3 * noise * wobble(model.seed)
                readings.append((model.model, step, component, depth, value))
        same = 0.8 - 0.05 * truth * wide + 0.1 * (number % 2)
        inside = 0.7 + truth * wide * (0.2 - 0.1 * late)
        trends = {("logits", "same_prediction"): same}
        trends |= dict.fromkeys(product(COMPONENTS[:2], ("cka", "pwcca", "procrustes")), inside)
        trends |= dict.fromkeys(product(COMPONENTS[:2], ["pwcca"]), 0.7 if truth > 0 else inside)
        trends[COMPONENTS[2], "cka"], trends[COMPONENTS[3], "cka"] = (same, 1 - same)[::truth]
        for (component, measure), trend in trends.items():
            own = {model.model: noise * wobble(model.seed) for model in kin.itertuples()}
            for (a, b), split in product(combinations(own, 2), EVALUATION):
                scores.append((a, b, step, split, component, measure, trend + own[a] + own[b]))
    columns = ["model_a", "model_b", "step_a", "split", "component_a", "measure", "value"]
    scores = pd.DataFrame(scores, columns=columns).assign(options="", floor=0.0)
    return {
        "models": models,
        "accuracy": pd.DataFrame(accuracy, columns=["model", "step", "split", "accuracy"]),
        "similarity": scores.assign(step_b=scores["step_a"], component_b=scores["component_a"]),
        "algorithm": pd.DataFrame(
            readings, columns=["model", "step", "component", "depth", "value"]
        ),
    }


def judged(tables):
    return claims_table(StudyTables(tables, MEASURES, max_depth=5)).set_index("claim")


def unlearned(tables, which):
    accuracy = tables["accuracy"]
    failing = accuracy["model"].str.contains(which) & (accuracy["split"] == "unseen_structure")
    return tables | {"accuracy": accuracy.assign(accuracy=accuracy["accuracy"].mask(failing, 0.6))}


def test_claims_that_are_plainly_true_hold():
    claims = judged(made_up(truth=1, noise=0.002))
    assert claims["verdict"].to_dict() == dict.fromkeys(CLAIMS, "holds")
    assert claims["effect"]["agreement_falls_with_width"] == pytest.approx(0.1, abs=0.005)
    assert (claims["low"] > claims["threshold"]).all()


def test_claims_that_are_plainly_false_are_contradicted():
    tables = made_up(truth=-1, noise=0.002)
    assert set(judged(tables)["verdict"].drop("learns_structure")) == {"contradicted"}
    assert judged(unlearned(tables, "w32"))["verdict"]["learns_structure"] == "contradicted"


@pytest.mark.parametrize("truth", [1, -1])
def test_claims_lost_in_noise_are_inconclusive(truth):
    verdicts = judged(made_up(truth, noise=0.6))["verdict"]
    assert verdicts.to_dict() == dict.fromkeys(CLAIMS, "inconclusive")


def test_models_that_did_not_learn_are_left_out_and_named():
    tables = made_up(truth=1, noise=0.002, widths=(16, 32, 64, 128))
    scores = tables["similarity"]
    scores.loc[scores["model_a"].str.startswith("w16"), "value"] = 0.1
    claim = judged(unlearned(tables, "w16")).loc["agreement_falls_with_width"]
    assert (claim["verdict"], claim["verdict_all_models"]) == ("holds", "contradicted")
    assert (claim["models"], claim["left_out"]) == (9, "w16-s0 w16-s1 w16-s2")


def test_a_study_too_small_for_a_claim_does_not_test_it(tiny_run):
    assert set(tl.load(tiny_run).tables["claims"]["verdict"]) == {"not tested"}
    claims = judged(made_up(truth=1, noise=0.002, widths=[128]))
    untested = claims[claims["verdict"] == "not tested"]
    assert list(untested.index) == [name for name, claim in CLAIMS.items() if claim.widths > 1]
    assert untested["effect"].isna().all()
    tables = made_up(truth=1, noise=0.002)
    assert judged(tables | {"similarity": pd.DataFrame()})["verdict"].eq("not tested").sum() == 5


def test_intervals_over_three_seeds_cover_the_truth():
    rng, widths, covered = np.random.default_rng(0), np.repeat([1, 2], 3), 0
    for values in rng.standard_normal((400, 6)) * widths:

        def gap(chosen, values=values):
            return values[chosen & (widths == 1)].mean() - values[chosen & (widths == 2)].mean()

        found = estimate(gap, np.ones(6, bool), widths)
        covered += found.low < 0 < found.high
    assert 0.92 < covered / 400 < 0.99


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.parent.name)
def test_the_published_verdicts_follow_from_the_published_tables(path):
    study = published(path.parent)
    again = tidy(claims_table(study))
    columns = [name for name in again.columns if name != "evidence"]
    pd.testing.assert_frame_equal(again[columns], study["claims"][columns], atol=2e-4)
