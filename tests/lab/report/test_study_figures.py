"""What a study's figures show, without a browser."""

import shutil

import altair as alt
import pandas as pd
import pytest
import vl_convert

from tests.lab.report.tables import made_up, with_tables
from twinlens.lab.charts import condition_colour, last_scores, score_grid
from twinlens.lab.report.results import draw
from twinlens.lab.report.similarity_figures import _lines
from twinlens.lab.study.folder import RunFolder
from twinlens.support.files import write_whole


@pytest.fixture(scope="module")
def study():
    return made_up(1)


def test_a_pair_keeps_its_interval_in_either_order(study):
    scores = study["similarity"]
    turned = scores.assign(model_a=scores["model_b"], model_b=scores["model_a"])
    pairs = last_scores(with_tables(study, similarity=turned), "layer2.key", "cka")
    assert list(pairs["high"] - pairs["value"]) == pytest.approx([0.01] * 120)


def test_a_legend_names_only_the_conditions_that_are_drawn(study):
    colour = condition_colour(study, pd.DataFrame({"condition": ["32"]})).to_dict()
    assert colour["legend"]["values"] == ["32"]
    assert colour["scale"]["domain"] == ["16", "32"]


def test_a_grid_that_lacks_a_cell_keeps_each_panel_under_its_titles(study):
    cells = [(split, panel) for split in study.splits for panel in "qcb"]
    del cells[4]
    table = pd.DataFrame(cells, columns=["split", "panel"]).assign(measure="cka", value=0.5)
    table["cell"] = table["split"] + " " + table["panel"]
    panel = alt.Chart(width=100, height=100).mark_text().encode(text="cell:N")
    places = {}

    def note(item, x=0, y=0):
        x, y = x + (item.get("x") or 0), y + (item.get("y") or 0)
        places[str(item.get("text"))] = x, y
        for inner in item.get("items", ()):
            note(inner, x, y)

    spec = score_grid(study, table, lambda part: panel).to_dict()
    note(vl_convert.vegalite_to_scenegraph(spec)["scenegraph"])
    for split, name in cells:
        expected = places[name][0], places[split][1]
        assert places[f"{split} {name}"] == pytest.approx(expected, abs=10)


def test_only_a_measure_in_its_own_units_gets_its_own_scale(study):
    table = pd.DataFrame({"measure": ["cka", "rsa", "far"], "value": [0.5, 0.9, 70]})
    table = table.assign(panel=table["measure"], split="unseen_depth", condition="16", model="m0")
    spec = score_grid(study, table, lambda part: _lines(study, part, width=9, height=9)).to_dict()
    panels = [[row["panel"] for row in rows] for rows in spec["datasets"].values()]
    assert panels == [["cka", "rsa"], ["far"]]
    assert "independent" not in str(spec)


@pytest.mark.slow
def test_figures_that_no_longer_apply_are_removed(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "twinlens.lens.report.page._write_figure",
        lambda folder, name, _: write_whole(folder / f"{name}.svg", ""),
    )
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    earlier = ["factor_dropout", "accuracy_by_length"]
    with (folder / "report.html").open("a") as page:
        page.writelines(f'<figure id="{name}">' for name in earlier)
    for name in [*earlier, "factor_of_my_own"]:
        (folder / f"figures/{name}.png").touch()
    said = draw(RunFolder.open(folder))
    left = {path.stem for path in (folder / "figures").iterdir()}
    assert left >= {"factor_of_my_own", "accuracy_by_depth"}
    assert left.isdisjoint(earlier)
    assert said[0].startswith("Take two models")
