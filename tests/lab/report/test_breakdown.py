"""Where a study's models disagree, and a study's figures for a user's own checkpoints."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import twinlens as tl
from tests.test_docs import assert_says, blocks, results
from twinlens.lab.analysis.network import Network
from twinlens.lab.tasks.dyck.breakdowns import depth_and_distance

PUBLISHED = Path(__file__).parents[3] / "docs/reproduction/by_sentence"
KEYS = ["model_a", "model_b", "split", "component_a", "measure", "by", "level"]


def by_a_stack(sentences):
    """Each row's depth and distance."""
    for sentence in sentences:
        opened = []
        for place, word in enumerate(sentence.split()):
            depth = len(opened)
            yield depth, place - opened.pop() if word.endswith(")") else np.nan
            opened += [place] if word.startswith("(") else []


def test_depth_and_distance_are_those_of_a_stack():
    run = tl.load(PUBLISHED)
    sentences = run.sentences("unseen_depth")[:40]
    found = depth_and_distance(run._folder.config.task.parse(sentences, "these"), 8)
    np.testing.assert_array_equal(
        np.column_stack(list(found.values())), list(by_a_stack(sentences))
    )


def test_the_published_levels_add_up_to_the_published_whole_and_the_page_quotes_them():
    run = tl.load(PUBLISHED)
    levels = run.tables["breakdown"].query("split == 'unseen_depth'")
    agreement = levels[levels.measure == "same_prediction"]
    whole = run.comparison("unseen_depth").matrix("same_prediction")
    for (a, b, _), own in agreement.groupby(["model_a", "model_b", "by"]):
        assert np.average(own.value, weights=own.rows) == pytest.approx(whole[a][b], abs=2e-4)
    page = (PUBLISHED.parent / "README.md").read_text()
    widths = levels.model_a.str.extract(r"w(\d+)")[0]
    means = levels.groupby(["component_a", "by", "level", widths]).value.mean().unstack()
    for row in [*means.loc["logits"].to_numpy(), *means.loc["layer2.key", "depth"].to_numpy()]:
        assert " | ".join(f"{value:.3f}" for value in row) in page


@pytest.mark.slow
def test_the_published_breakdown_comes_from_the_published_weights():
    run = tl.load(PUBLISHED)
    scored = tl.compare(
        {name: run.subject(name) for name in run.models[:2]},
        ["cka", "same_prediction"],
        input_sets={"unseen_depth": "unseen_depth"},
        layers="layer2.key",
        by=["depth", "distance"],
        cuts={"depth": [6], "distance": [2, 10]},
    ).breakdown.set_index(KEYS)
    stored = run.tables["breakdown"].set_index(KEYS)
    np.testing.assert_allclose(stored.value[scored.index], scored.value, atol=2e-3)


def test_a_study_gives_what_compare_gives_with_a_figure(tiny_run):
    run = tl.load(tiny_run)
    pair = {name: run.subject(name) for name in run.models[:2]}
    direct = tl.compare(
        pair,
        ["cka", "same_prediction"],
        input_sets={"unseen_depth": "unseen_depth"},
        components=["layer1.key", "layer1.query"],
        by=["depth", "distance"],
        cuts={"depth": [4], "distance": [2, 10]},
    ).breakdown.set_index(KEYS)
    stored = run.comparison("unseen_depth").breakdown.set_index(KEYS)
    assert len(stored) == 2 * len(direct) == 30
    np.testing.assert_allclose(stored.value[direct.index], direct.value, atol=1e-6)
    assert (tiny_run / "figures/breakdown.svg").exists()


@pytest.mark.slow
def test_checkpoints_too_large_to_keep_are_not_run_for_each_level(monkeypatch):
    run, rows, plain = tl.load(PUBLISHED), [], Network.run
    pair = {seed: run.subject(f"decoder-w64-s{seed}") for seed in "01"}
    given = {
        "inputs": "unseen_depth",
        "layers": "layer2.*",
        "components": "matching",
        "by": "depth",
    }
    roomy = tl.compare(pair, **given)
    monkeypatch.setattr(
        Network, "run", lambda x, b, *r: rows.append(len(b.inputs)) or plain(x, b, *r)
    )
    tight = tl.compare(pair, memory="20MB", **given)
    assert sum(rows) == 2 * roomy.table.rows.max()
    np.testing.assert_allclose(tight.breakdown.value, roomy.breakdown.value, atol=1e-5)


@pytest.mark.slow
def test_measures_that_run_the_networks_are_broken_down_too():
    run = tl.load(PUBLISHED)
    pair = {seed: run.subject(f"decoder-w16-s{seed}") for seed in "01"}
    sentences = run.sentences("unseen_depth")[:60]
    long = np.array([len(each.split()) > 60 for each in sentences])
    measures = ["attention_similarity", "stitching", "fisher_cka"]
    given = {"layers": "final", "components": "matching"}
    by = {"long": long, "depth": "depth", "position": "position"}
    result = tl.compare(
        pair, [f"{x}:examples=50" for x in measures], inputs=sentences, by=by, **given
    )
    keys = ["measure", "model_a", "component_a"]
    whole = result.table.set_index(keys)
    for (*key, _), own in result.breakdown.groupby([*keys, "by"]):
        assert own.rows.sum() == whole.rows[tuple(key)]
        if key[0] != "fisher_cka":
            assert np.average(own.value, weights=own.rows) == pytest.approx(whole.value[tuple(key)])
    assert result.breakdown.groupby(["measure", "by"]).ngroups == 9

    # With a sample of two, each is a level, and its rows show which sentence it is.
    names = [str(len(each.split())) for each in sentences]
    two = tl.compare(pair, "attention_similarity:examples=2", inputs=sentences, by=names, **given)
    assert (two.breakdown.rows % two.breakdown.level.astype(int) == 0).all()
    given["inputs"] = [each for each, chosen in zip(sentences, long, strict=True) if chosen]
    alone = tl.compare(pair, measures[:2], **given).table
    found = tl.compare(pair, measures[:2], **given | {"inputs": sentences}, by=long).breakdown
    np.testing.assert_allclose(found[found.level == "True"].value, alone.value, atol=1e-6)


def own_checkpoints():
    rng, subjects, rows = np.random.default_rng(0), {}, []
    x = rng.standard_normal((80, 6))
    for width in (16, 128):
        for seed in range(3):
            for step in (0, 10, 100):
                z = x + rng.standard_normal(x.shape) * 10 / (5 + step)
                subjects[name := f"{width}/{seed}/{step}"] = {"early": z, "late": z**3, "logits": z}
                rows.append({"subject": name, "width": width, "seed": seed, "step": step})
    return subjects, pd.DataFrame(rows)


def test_a_point_over_training_is_a_mean_against_the_other_seeds():
    subjects, table = own_checkpoints()
    result = tl.compare(subjects, checkpoints=table)
    assert len(result.table[["model_a", "model_b"]].drop_duplicates()) == 2 * 3 * 3
    spec = result.plot_training("similarity_by_activation").to_dict()
    points = pd.DataFrame(*spec["datasets"].values()).set_index(["model", "step", "panel"])
    own, *others = (subjects[f"128/{seed}/10"]["late"] for seed in (1, 0, 2))
    expected = np.mean([tl.score(own, other, "cka") for other in others])
    assert points.value["width 128, seed 1", 10, "late"] == pytest.approx(expected)
    assert len(points) == 6 * 2 * 3


@pytest.mark.slow
def test_figures_over_training_are_saved_and_drawn_again(tmp_path):
    subjects, table = own_checkpoints()
    table.to_csv(tmp_path / "which.csv", index=False)
    result = tl.compare(subjects, checkpoints=tmp_path / "which.csv")
    result.save(tmp_path / "out")
    assert (tmp_path / "out/figures/similarity_over_training.pdf").exists()
    assert tl.load(tmp_path / "out").plot_training().to_dict() == result.plot_training().to_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(columns="seed"), "no column 'seed'"),
        (lambda x: x[1:], "one row for 16/0/0"),
        (lambda x: x.drop(columns="width"), "tells them apart"),
        (lambda x: x.assign(loss=range(len(x))), "No two seeds"),
        (lambda x: x.assign(step=x.step / 7), "whole number"),
        (lambda x: 3, "not a table"),
    ],
)
def test_a_bad_table_of_checkpoints_is_refused(change, message):
    subjects, table = own_checkpoints()
    with pytest.raises(tl.InputError, match=message):
        tl.compare(subjects, checkpoints=change(table))


@pytest.mark.slow
def test_the_page(monkeypatch):
    monkeypatch.chdir(PUBLISHED.parents[2])
    first, finer, _ = results("docs/breakdown.md")
    assert_says(first.summary, blocks("docs/breakdown.md", "text")[0], rtol=0.01)
    assert finer.breakdown.level.tolist() == ["1", "2 to 3", "4 to 9", "10 to 29", "30 or more"]
