"""Made-up tables of a study, whose right conclusions are known."""

from dataclasses import replace
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pandas as pd

from tests.lab.models.plans import dyck
from twinlens.lab.analysis.effects import effects_table
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.report.study_page import study_page
from twinlens.lab.study.study_file import load_config
from twinlens.lens.declarations import declarations
from twinlens.lens.links import link_table
from twinlens.lens.measures.choice import choose_all
from twinlens.support.tables import tidy


def made_up(slope, *, swept=False):
    """Two conditions of eight seeds: widths, or else rates of dropout. Only the second learns, and
    it has the higher CKA. Agreement follows CKA at this slope."""
    rng, measures = np.random.default_rng(0), declarations(choose_all(["cka", "same_prediction"]))
    second = np.arange(16) >= 8
    models = pd.DataFrame({"model": [f"m{i}" for i in range(16)], "seed": np.arange(16) % 8})
    models = models.assign(architecture="decoder", family="decoder", steps=9, state="finished")
    models = models.assign(width=np.where(second | swept, 32, 16), condition=second.astype(str))
    if swept:
        models["training.dropout"] = np.where(second, 0.5, 0)
    oddness, rows = rng.random(16) / 10, []
    for i, j in combinations(range(16), 2):
        cka = 0.7 + 0.2 * (i >= 8) - oddness[i] - oddness[j]
        same = 0.6 + slope * (cka - 0.7) + rng.normal(0, 0.005)
        rows.append((f"m{i}", f"m{j}", "layer2.key", "cka", cka))
        rows.append((f"m{i}", f"m{j}", "layer2.query", "cka", cka))
        rows.append((f"m{i}", f"m{j}", "logits", "same_prediction", same))
    scores = pd.DataFrame(rows, columns=["model_a", "model_b", "component_a", "measure", "value"])
    scores = scores.assign(component_b=scores["component_a"], split="unseen_depth", options="")
    scores = scores.assign(step_a=9, step_b=9, floor=0.0)
    scores = scores.assign(low=scores["value"] - 0.01, high=scores["value"] + 0.01)
    hold = {"dropout" if swept else "width": models["condition"]}
    keys = scores[scores["component_a"] != "layer2.query"]
    links = link_table(keys, measures, list(models["model"]), hold=hold)
    accuracy = pd.concat(
        models.assign(step=9, split=split, accuracy=top - ~second / 5, accuracy_on_fewer=np.nan)
        for split, top in (("unseen_structure", 0.99), ("unseen_depth", 0.7))
    )
    tables = {"models": models, "similarity": scores, "accuracy": accuracy}
    study = StudyTables(
        tables | {"link": tidy(links.assign(among="all"))}, measures, dyck().outline
    )
    return with_settings(with_tables(study, effects=effects_table(study)), "quick")


def with_settings(study, preset):
    return replace(study, facts={**study.facts, "config": load_config(str(preset)).model_dump()})


def with_tables(study, **tables):
    return replace(study, tables={**study.tables, **tables})


def page_of(study):
    """The report of tables that have no run folder."""
    manifest = {"finished": True, "config": {}, "files": {}, "environments": []}
    with patch.object(StudyTables, "of", return_value=study):
        return study_page(study.tables, manifest)
