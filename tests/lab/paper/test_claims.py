"""The rules for the paper's claims, on made-up studies and on the published ones."""

import re
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from scripts.publish import published
from tests.lab.models.plans import dyck
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.paper.claims import CLAIMS
from twinlens.lab.paper.evidence import estimate, lowest
from twinlens.lab.paper.verdicts import claims_table
from twinlens.lab.study.growth import check_growth
from twinlens.lab.study.study_file import load_config
from twinlens.lab.tasks.dyck.splits import EVALUATION
from twinlens.lens.declarations import declarations
from twinlens.lens.measures.choice import choose_all
from twinlens.support.manifest import read_manifest
from twinlens.support.tables import tidy

STEPS = [10, 30, 100, 300, 1000]
MEASURES = declarations(choose_all(["cka", "pwcca", "procrustes", "same_prediction"]))
COMPONENTS = ["layer2.key", "layer2.query", "layer2.mlp_out", "final"]
IN_WORDS = {
    "holds": "supported",
    "contradicted": "contradicted",
    "inconclusive": "inconclusive",
    "not tested": "not tested",
}
PAGE = Path(__file__).parents[3] / "docs/reproduction/README.md"
PUBLISHED = sorted(PAGE.parent.glob("**/claims.csv"))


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

    for (width, condition), (number, step) in product(models.groupby("width"), enumerate(STEPS)):
        wide, late = np.log2(width / 64), number / 4
        for model in condition.itertuples():
            values = {
                "unseen_structure": [0.98, 0.999, 0.99][model.seed % 3] if step > 10 else 0.2,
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
            own = {model.model: noise * wobble(model.seed) for model in condition.itertuples()}
            for (a, b), split in product(combinations(own, 2), EVALUATION):
                scores.append((a, b, step, split, component, measure, trend + own[a] + own[b]))
    columns = ["model_a", "model_b", "step_a", "split", "component_a", "measure", "value"]
    scores = pd.DataFrame(scores, columns=columns).assign(options="", floor=0.0)
    accuracy = pd.DataFrame(accuracy, columns=["model", "step", "split", "accuracy"])
    return {
        "models": models.assign(condition="decoder-w" + models["width"].astype(str)),
        "accuracy": accuracy.assign(
            accuracy_on_fewer=accuracy["accuracy"], closers=60_000, sentences=20_000
        ),
        "similarity": scores.assign(step_b=scores["step_a"], component_b=scores["component_a"]),
        "algorithm": pd.DataFrame(
            readings, columns=["model", "step", "component", "depth", "value"]
        ),
    }


def judged(tables):
    return claims_table(
        StudyTables(tables, MEASURES, dyck().outline, {"only_ranked": [], "deepest": {"train": 5}})
    ).set_index("claim")


def unlearned(tables, which, until=1000):
    accuracy = tables["accuracy"]
    failing = accuracy["model"].str.contains(which) & (accuracy["split"] == "unseen_structure")
    lowered = (accuracy["accuracy"] * 10 - 9.2).clip(0.2)  # 0.6, 0.79 and 0.7
    lowered = accuracy["accuracy"].mask(failing & (accuracy["step"] <= until), lowered)
    return tables | {"accuracy": accuracy.assign(accuracy=lowered)}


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
    tables = made_up(truth, noise=0.6)
    assert set(judged(tables)["verdict"].drop("learns_structure")) == {"inconclusive"}
    assert judged(unlearned(tables, "w32-s0"))["verdict"]["learns_structure"] == "inconclusive"


def test_a_diverged_model_counts_against_every_model_learning():
    tables = made_up(truth=1, noise=0.002)
    tables["models"].loc[tables["models"]["model"] == "w128-s0", "state"] = "diverged"
    claim = judged(tables).loc["learns_structure"]
    assert (claim["verdict"], claim["left_out"]) == ("inconclusive", "w128-s0")
    assert judged(unlearned(tables, "w128"))["verdict"]["learns_structure"] == "contradicted"


def test_a_width_that_loses_a_seed_is_no_longer_called_the_widest():
    claim = judged(unlearned(made_up(1, 0.002), "w128-s0")).loc["agreement_falls_with_width"]
    assert claim["effect_name"].endswith("from width 32 to 64")
    assert claim["effect_name_all_models"].endswith("from width 32 to 128")
    assert "from width 32 to 128" in claim["evidence_all_models"]
    assert claim["why_left_out"] == (
        "Did not learn the task: w128-s0. Fewer than 3 seeds of the width remain: w128-s1, w128-s2."
    )


def test_growing_alike_is_measured_from_when_the_task_is_learned():
    tables = made_up(truth=1, noise=0.002)
    claim = judged(unlearned(tables, "w128", until=100)).loc["diverges_over_training"]
    assert "loss in CKA since step 300 at width 128 is 0.025" in claim["evidence"]
    late = judged(unlearned(tables, "w128", until=300))
    assert late["verdict"]["diverges_over_training"] == "not tested"


def test_a_peak_is_judged_on_the_same_sentences_throughout(tiny_run):
    tables = made_up(truth=1, noise=0.002)
    tables["accuracy"].loc[tables["accuracy"]["step"] == 1000, "accuracy"] += 0.3
    assert judged(tables)["verdict"]["depth_peaks_early"] == "holds"

    real = tl.load(tiny_run).tables["accuracy"].query("step > 0").dropna()
    same = real["accuracy"] == real["accuracy_on_fewer"]
    assert same[real["step"] < 150].all()
    assert not same[real["step"] == 150].all()


def test_other_architectures_do_not_disturb_the_verdicts():
    tables = made_up(truth=1, noise=0.002)
    others = tables["models"][:2].assign(model=["a", "b"], architecture="lstm", family="lstm")
    others["condition"] = "lstm-w16"
    scores = tables["similarity"].query("component_a == 'final'")[:1]
    scores = scores.assign(model_a="a", model_b="b", component_a="hidden", component_b="hidden")
    tables["models"] = pd.concat([tables["models"], others])
    tables["similarity"] = pd.concat([tables["similarity"], scores], ignore_index=True)
    assert set(judged(tables)["verdict"]) == {"holds"}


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


def test_the_worst_models_interval_is_that_of_a_bootstrap():
    rng, widths = np.random.default_rng(0), np.repeat([1, 2], [3, 8])
    for values in rng.random((10, 11)):
        draws = [rng.choice(values[widths == w], (20_000, sum(widths == w))) for w in (1, 2)]
        ends = np.quantile(np.hstack(draws).min(axis=1), [0.025, 0.975], method="inverted_cdf")
        found = lowest(values, np.full(11, 1e12), widths)  # a test set without noise
        assert [found.low, found.high] == pytest.approx(list(ends), abs=1e-5)


@pytest.mark.parametrize("name", [path.relative_to(PAGE.parent).parts[0] for path in PUBLISHED])
def test_the_published_verdicts_follow_from_the_published_tables(name):
    study = published(PAGE.parent / name)
    again = tidy(claims_table(study))
    columns = [name for name in again.columns if not name.startswith("evidence")]
    pd.testing.assert_frame_equal(again[columns], study["claims"][columns], atol=2e-4)


def test_two_published_models_are_scored_again_and_agree_as_published():
    run = tl.load(folder := PAGE.parent / "by_sentence")
    a, b = names = ["decoder-w64-s0", "decoder-w64-s1"]
    networks = {name: run.subject(name) for name in names}
    for split in ("unseen_structure", "unseen_depth"):
        again = tl.compare(networks, "same_prediction", inputs=run.sentences(split))
        stored = run.comparison(split).matrix("same_prediction").loc[a, b]
        assert 0.5 < stored < 1
        # On another processor, a near tie or two among some 10,000 closers may fall the other way.
        assert again.table["value"][0] == pytest.approx(stored, abs=2e-4)
    with pytest.raises(tl.InputError, match="only final weights"):
        check_growth(folder, read_manifest(folder), load_config("by_sentence"))


def test_the_page_gives_every_published_verdict():
    """Each column of its table links to a run's verdicts, and each row names a claim."""
    section = PAGE.read_text(encoding="utf-8").split("## Verdicts")[1].split("\n## ")[0]
    header, _, *rows = (line.split("|")[1:-1] for line in section.splitlines() if line[:1] == "|")
    files = [PAGE.parent / re.search(r"\]\((.+)\)", cell)[1] for cell in header[1:]]
    assert sorted(files) == PUBLISHED
    for column, path in enumerate(files, start=1):
        shown = {row[0].split("`")[1]: row[column].strip(" *").lower() for row in rows}
        stored = {
            row.claim: IN_WORDS[row.verdict]
            + f" ({IN_WORDS[row.verdict_all_models]})" * (row.verdict != row.verdict_all_models)
            for row in pd.read_csv(path).itertuples()
        }
        assert shown == stored


@pytest.mark.parametrize(
    ("heading", "run"), [("brackets", "population"), ("flip-flop", "flipflop")]
)
def test_the_page_of_leaderboards_gives_the_published_links(heading, run):
    text = (PAGE.parents[1] / "leaderboard.md").read_text(encoding="utf-8")
    section = text.split(f"## On {heading}")[1].split("\n## ")[0]
    rows = re.findall(
        r"^\| `(\w+)` \| `([\w.]+)` \| (\S+) \((\S+) to (\S+)\)", section, re.MULTILINE
    )
    stored = pd.read_csv(PAGE.parent / run / "leaderboard.csv").set_index(["measure", "component"])
    assert len(rows) >= 3
    for measure, component, *shown in rows:
        numbers = stored.loc[(measure, component), ["correlation_held", "low_held", "high_held"]]
        assert list(numbers) == pytest.approx(list(map(float, shown)), abs=0.0051)


def test_agreement_must_fall_on_both_out_of_distribution_splits():
    tables = made_up(truth=1, noise=0.002)
    scores = tables["similarity"]
    other = (scores["split"] == "unseen_structure") & (scores["measure"] == "same_prediction")
    rising = scores.assign(value=scores["value"].mask(other, 1.6 - scores["value"]))
    claim = judged(tables | {"similarity": rising}).loc["agreement_falls_with_width"]
    assert claim["verdict"] == "contradicted"
    assert re.findall(r"split: (\w+)", claim["evidence"]) == ["holds", "contradicted"]
    claim = judged(tables | {"similarity": scores[~other]}).loc["agreement_falls_with_width"]
    assert (claim["verdict"], "tables lack" in claim["evidence"]) == ("inconclusive", True)
