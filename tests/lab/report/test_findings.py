"""The sentences follow the tables, whichever way those fall."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import vl_convert

import twinlens as tl
from tests.lab.models.plans import dyck
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.findings import findings
from twinlens.lab.report.study_page import study_page
from twinlens.lens.declarations import declarations
from twinlens.lens.links import link_table
from twinlens.lens.measures.choice import choose_all
from twinlens.support.manifest import read_manifest
from twinlens.support.tables import tidy


def made_up(slope):
    """Sixteen models whose CKA rises with width, and whose agreement follows it at this slope."""
    rng, measures = np.random.default_rng(0), declarations(choose_all(["cka", "same_prediction"]))
    models = pd.DataFrame({"model": [f"m{i}" for i in range(16)], "width": [16] * 8 + [32] * 8})
    models = models.assign(architecture="decoder", family="decoder", steps=9)
    oddness, rows = rng.random(16) / 10, []
    for i, j in combinations(range(16), 2):
        cka = 0.7 + 0.2 * (i >= 8) - oddness[i] - oddness[j]
        same = 0.6 + slope * (cka - 0.7) + rng.normal(0, 0.005)
        rows.append((f"m{i}", f"m{j}", "layer2.key", "cka", cka))
        rows.append((f"m{i}", f"m{j}", "logits", "same_prediction", same))
    scores = pd.DataFrame(rows, columns=["model_a", "model_b", "component_a", "measure", "value"])
    scores = scores.assign(component_b=scores["component_a"], split="unseen_depth", options="")
    scores = scores.assign(step_a=9, step_b=9, floor=0.0)
    links = link_table(scores, measures, list(models["model"]), hold={"width": models["width"]})
    accuracy = pd.concat(
        models.assign(step=9, split=split, accuracy=top - (models["width"] == 16) / 5)
        for split, top in (("unseen_structure", 0.99), ("unseen_depth", 0.7))
    )
    tables = {"models": models, "similarity": scores, "accuracy": accuracy}
    return StudyTables(tables | {"link": tidy(links.assign(among="all"))}, measures, dyck().outline)


@pytest.mark.parametrize(
    ("slope", "answer", "trend"),
    [
        (1, "In this run, models alike inside also behave alike.", "it rises. Friedman"),
        (-1, "In this run, models alike inside behave less alike.", "it falls"),
        (0, "This run does not show that", "it stays level"),
    ],
)
def test_the_answer_follows_the_data(slope, answer, trend):
    first, learning, seeds, *_ = findings(made_up(slope))
    assert first.startswith(answer)
    assert learning.startswith("8 of the 16 trained models learned the task")
    assert "mean accuracy is 0.79 and 0.99 for widths 16 and 32" in learning
    assert trend in seeds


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
def test_a_legend_names_only_the_floors_that_were_scored(tiny_run, shuffled):
    tables = tl.load(tiny_run).tables
    if not shuffled:
        tables["similarity"] = tables["similarity"].assign(floor=np.nan)
    figures = {each.name: each for each in study_page(tables, read_manifest(tiny_run)).figures}
    drawn = vl_convert.vegalite_to_svg(figures["similarity_by_width"].chart.to_dict())
    assert ">Untrained networks<" in drawn
    assert (">Rows shuffled<" in drawn) == shuffled


def test_a_test_that_could_not_pass_gives_no_verdict(tiny_run):
    said = study_page(tl.load(tiny_run).tables, read_manifest(tiny_run)).findings
    assert said[0].startswith("This run has too few seeds to test")
    assert said[-2].startswith("There are too few seeds to rank the measures.")


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        (["cka", "pwcca"], "the Procrustes of layer1.key is"),
        (["cka", "pwcca", "procrustes"], "depths, the share of same"),
    ],
)
def test_the_report_leads_with_the_measures_that_the_last_step_has(tiny_run, dropped, expected):
    tables = tl.load(tiny_run).tables
    tables["similarity"] = tables["similarity"].query("step_a != 150 or measure not in @dropped")
    page = study_page(tables, read_manifest(tiny_run))
    assert any(expected in sentence for sentence in page.findings)
    assert "similarity_over_training" in [figure.name for figure in page.figures]
