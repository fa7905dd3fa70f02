"""A study's report: its finding and main figure, then every figure that its tables allow."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.paper import figures as paper_figures
from twinlens.lab.report import (
    breakdown_figure,
    factor_figures,
    population_figures,
    role_figures,
    similarity_figures,
    training_figures,
)
from twinlens.lab.report.answer import answer, headline
from twinlens.lab.report.claim_listings import claim_listings
from twinlens.lab.report.findings import findings
from twinlens.lab.report.study_introduction import opening, subtitle
from twinlens.lab.report.wording import glossary, split_terms
from twinlens.lab.study.conditions import swept
from twinlens.lens.report.page import Listing, Page
from twinlens.lens.report.style import Figure

# By section. Each draws its figure if the tables allow, and the page opens on the first drawn.
FIGURES = {
    "Similarity between seeds": [
        similarity_figures.overview,
        factor_figures.factors,
        breakdown_figure.breakdown,
        similarity_figures.similarity_by_width,
        similarity_figures.similarity_over_training,
        similarity_figures.similarity_by_activation,
        similarity_figures.measures,
        similarity_figures.roles,
    ],
    "Similarity and behaviour": [
        population_figures.link,
        role_figures.leaderboard,
        role_figures.parting,
        population_figures.maps,
    ],
    "Learning": [
        training_figures.accuracy,
        paper_figures.accuracy_by_depth,
        training_figures.breakdowns,
        training_figures.loss,
    ],
    "Inside the models": [
        paper_figures.projections,
        paper_figures.algorithm,
        paper_figures.construction,
        paper_figures.attention,
    ],
}


def study_figures(study: StudyTables) -> Iterator[Figure]:
    for section, drawers in FIGURES.items():
        for draw in drawers:
            for figure in draw(study):
                yield replace(figure, section=section)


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
        "This gives each model's accuracy on each split at the end of training. In a model's name, "
        "w is followed by its width and s by its seed."
    )
    verdicts, evidence = claim_listings(study)
    return Page(
        title=headline(study),
        subtitle=" ".join([subtitle(study), *partial]),
        opening=opening(study),
        answer=partial + answer(study),
        findings=findings(study),
        warnings=list(study["warnings"].get("warning", [])),
        figures=list(study_figures(study)),
        leading=verdicts,
        listings=[*evidence, Listing("The models", caption, models, split_terms(study))],
        glossary=glossary(study) | (paper_figures.TERMS if paper.applies_to(study.outline) else {}),
        settings={name: manifest[name] for name in ("config", "files", "environments")},
    )
