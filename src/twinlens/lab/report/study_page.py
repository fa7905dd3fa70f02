"""A study's report: what was done and found, then every figure that its tables allow."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from twinlens.errors import counted
from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.paper import figures as paper_figures
from twinlens.lab.report import (
    factor_figures,
    population_figures,
    role_figures,
    similarity_figures,
    training_figures,
)
from twinlens.lab.report.answer import answer
from twinlens.lab.report.findings import findings
from twinlens.lab.report.study_introduction import opening
from twinlens.lab.report.wording import glossary, split_terms, with_components_in_words
from twinlens.lab.study.conditions import swept
from twinlens.lens.report.page import Listing, Page

# Each draws its figure, if the tables allow.
FIGURES = [
    factor_figures.factors,
    training_figures.accuracy,
    similarity_figures.similarity_by_width,
    similarity_figures.similarity_over_training,
    similarity_figures.similarity_by_activation,
    paper_figures.projections,
    similarity_figures.measures,
    population_figures.link,
    role_figures.leaderboard,
    similarity_figures.roles,
    role_figures.parting,
    paper_figures.algorithm,
    paper_figures.accuracy_by_depth,
    training_figures.breakdowns,
    population_figures.maps,
    paper_figures.construction,
    paper_figures.attention,
    training_figures.loss,
]


def _claims_in_words(claims: pd.DataFrame) -> pd.DataFrame:
    sentences = claims.filter(regex="^(effect_name|evidence)").fillna("")
    return claims.assign(**sentences.map(with_components_in_words))


def study_page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    study = StudyTables.of(tables, manifest)
    partial = []
    if not manifest["finished"]:
        done = (study.models["state"] == "finished").sum()
        partial = [
            f"This report is partial: {done} of the {len(study.models)} models are finished, and "
            "the comparisons are not complete. It shows what is done so far."
        ]
    models = study["models"][["model", *swept(study["models"]), "state"]]
    clashing = {name: f"{name} split" for name in models.columns}
    models = models.join(study.final.rename(columns=clashing), on="model")
    caption = (
        "Accuracy at the end of training. In a model's name, w gives its width and s its seed."
    )
    # The title of the paper's task would mean nothing to a newcomer.
    of_paper = paper.applies_to(study.outline)
    task = "" if of_paper else f" on {study.outline.title}"
    return Page(
        title="Do networks that look alike inside also behave alike?",
        subtitle=f"A twinlens study of {counted(len(models), 'model')}{task}.",
        opening=opening(study),
        answer=partial + answer(study),
        findings=findings(study),
        warnings=list(study["warnings"].get("warning", [])),
        figures=[figure for draw in FIGURES for figure in draw(study)],
        listings=[Listing("The models", caption, models, split_terms(study))],
        claims=_claims_in_words(study["claims"]),
        glossary=glossary(study) | (paper_figures.TERMS if of_paper else {}),
        settings={name: manifest[name] for name in ("config", "files", "environments")},
    )
