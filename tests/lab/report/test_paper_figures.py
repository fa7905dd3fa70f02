"""`run.plot`, and what a figure for a paper must show."""

from pathlib import Path

import altair as alt
import numpy as np
import pandas as pd
import pytest
import vl_convert

import twinlens as tl
from scripts.publish import publish, published
from tests.lab.report.tables import made_up, with_tables
from tests.test_docs import blocks
from twinlens.lab.charts import CROSS
from twinlens.lab.paper import algorithm, inspection
from twinlens.lab.report.similarity_figures import overview
from twinlens.lab.report.study_page import study_figures
from twinlens.lab.report.training_figures import accuracy
from twinlens.lab.study.folder import RunFolder

PUBLISHED = Path(__file__).parents[3] / "docs/reproduction"
SIX = [
    *("accuracy", "similarity_by_width", "similarity_over_training"),
    *("similarity_by_activation", "projections", "measures"),
]


@pytest.fixture(scope="module")
def run():
    return tl.load(PUBLISHED / "by_sentence")


def rows_of(chart):
    return [pd.DataFrame(rows) for rows in chart.to_dict(validate=False)["datasets"].values()]


def drawn(chart, role, kind):
    """The items of one kind, such as the marks that are lines, as Vega lays them out."""

    def within(item):
        if (item.get("role"), item.get("marktype")) == (role, kind):
            yield from item["items"]
        for inner in item.get("items", ()):
            yield from within(inner)

    spec = chart.to_dict(validate=False)
    return list(within(vl_convert.vegalite_to_scenegraph(spec)["scenegraph"]))


@pytest.mark.slow
def test_the_published_run_has_the_papers_six_figures_and_a_whole_algorithm(run):
    assert set(SIX) <= run.figures.keys()
    recall, precision = rows_of(run.plot("algorithm"))  # and no curve through a single step
    assert set(recall["depth"]) == set(precision["depth"]) == set(range(11))
    deepest = [t[(t["depth"] == 10) & t["panel"].str.endswith("key")] for t in (recall, precision)]
    assert [t["value"].mean() for t in deepest] == pytest.approx([0.92, 0.55], abs=0.01)
    with pytest.raises(tl.InputError, match="similarity_by_width"):
        run.plot("similarity_by_widht")


@pytest.mark.slow
def test_an_edit_reaches_the_drawing_and_not_the_next_chart(run):
    chart = run.plot("similarity_by_width").transform_filter(alt.datum.split == "unseen_depth")
    chart.spec.layer[-1].encoding.color = alt.value("black")
    assert sum(dot.get("fill") == "black" for dot in drawn(chart, "mark", "symbol")) == 3 * 12
    assert "black" not in run.plot("similarity_by_width").to_json(validate=False)


@pytest.mark.heavy
def test_an_axis_fits_the_scores_and_a_distant_baseline_is_told():
    study = made_up(1)
    (figure,) = overview(study)
    labels = [float(label["text"]) for label in drawn(figure.chart, "axis-label", "text")]
    assert min(labels) >= 0.4
    assert "shuffled baseline is 0.00" in figure.caption

    near = study["similarity"].assign(floor=0.5)
    (figure,) = overview(with_tables(study, similarity=near))
    assert rows_of(figure.chart)[0]["floor"].eq(0.5).all()
    assert "shuffled baseline" not in figure.caption


@pytest.mark.heavy
def test_models_that_did_not_learn_are_crosses():
    (figure,) = overview(made_up(1))  # the eight of width 16 did not, and it has two panels
    dots = [dot for dot in drawn(figure.chart, "mark", "symbol") if dot["size"] < 100]
    crosses = [dot for dot in dots if dot["shape"] == CROSS]
    assert (len(dots), len(crosses), len({dot["fill"] for dot in crosses})) == (32, 16, 1)


@pytest.mark.heavy
def test_a_thick_line_is_the_mean_of_its_seeds_lines():
    study = made_up(1)
    rng, table = np.random.default_rng(0), study["accuracy"].query("split == 'unseen_structure'")
    table = pd.concat(table.assign(step=step, accuracy=rng.random(16)) for step in (3, 9))
    table = table.assign(accuracy_on_fewer=table["accuracy"])
    (figure,) = accuracy(with_tables(study, accuracy=table))
    points = pd.DataFrame(drawn(figure.chart, "mark", "line"))
    thick = points["strokeWidth"] == points["strokeWidth"].max()
    means, seeds = (points[x].groupby(["stroke", "x"])["y"].mean() for x in (thick, ~thick))
    assert (thick.sum(), (~thick).sum()) == (4, 32)
    assert list(means) == pytest.approx(list(seeds))


def test_figure_1_ends_on_the_accuracy_of_the_table_and_joins_only_like_with_like():
    study = published(PUBLISHED / "by_sentence")
    (points,) = rows_of(next(accuracy(study)).chart)
    last = points[points["step"] == 50_000].pivot(index="model", columns="split", values="value")
    pd.testing.assert_frame_equal(last, study.final, check_like=True)
    assert points["joined"].tolist() == (points["step"] < 50_000).tolist()


def test_a_probe_that_always_names_one_depth_has_full_recall_there_and_poor_precision():
    depth = np.repeat([1, 2], [9, 1])
    common, rare = algorithm.probe_readings("key", depth, np.full(10, 2))
    assert (rare["value"], rare["precision"]) == (1, 0.1)
    assert common["value"] == 0
    assert np.isnan(common["precision"])


@pytest.mark.slow
def test_the_published_readings_and_projections_follow_from_the_published_weights(run):
    network, splits = (
        run.subject("decoder-w64-s0"),
        RunFolder.open(PUBLISHED / "by_sentence").splits,
    )
    again = pd.DataFrame(algorithm.readings(network, splits["unseen_depth"]))
    stored = run.tables["algorithm"].query("model == 'decoder-w64-s0'")
    np.testing.assert_allclose(*(t[["value", "precision"]] for t in (again, stored)), atol=0.01)
    points = pd.DataFrame(inspection.inspect(network, splits)["projections"])
    both = (t[["x", "y", "depth"]].abs() for t in (points, run.tables["projections"]))
    np.testing.assert_allclose(*both, atol=0.01)


@pytest.mark.slow
def test_publishing_keeps_the_papers_figures(tiny_run, tmp_path):
    publish(tiny_run, tmp_path)
    whole, kept = ({f.name: f for f in study_figures(published(x))} for x in (tiny_run, tmp_path))
    for name in ("accuracy", "projections", "algorithm", "accuracy_by_depth", "attention"):
        for ours, theirs in zip(rows_of(kept[name].chart), rows_of(whole[name].chart), strict=True):
            pd.testing.assert_frame_equal(ours, theirs)


@pytest.mark.slow
def test_the_manuals_figure_for_print_is_black_on_two_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(PUBLISHED.parents[1])
    (code,), names = blocks("docs/results.md", "python"), {}
    exec(code.replace('"figure2.pdf"', repr(str(tmp_path / "figure2.pdf"))), names)
    assert (tmp_path / "figure2.pdf").read_bytes().startswith(b"%PDF")
    dots = drawn(names["chart"], "mark", "symbol")
    assert sum(dot.get("fill") == "black" for dot in dots) == 2 * 3 * 12
