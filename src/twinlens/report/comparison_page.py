"""A comparison's report."""

import re
from collections.abc import Iterator, Sequence

import pandas as pd

from twinlens.comparison.links import labelled
from twinlens.measures.choice import Declarations, is_distance
from twinlens.report import comparison_figures
from twinlens.report.link_words import strongest
from twinlens.report.page import Listing, Page
from twinlens.report.style import Figure
from twinlens.subject import LOGITS

MOST_LISTED = 200


def comparison_page(
    table: pd.DataFrame, links: pd.DataFrame, measures: Declarations, warnings: Sequence[str]
) -> Page:
    table = labelled(table)
    subjects = dict.fromkeys([*table["model_a"], *table["model_b"]])
    columns = [
        "model_a",
        "component_a",
        "model_b",
        "component_b",
        "measure",
        "value",
        "low",
        "high",
    ]
    listings = [
        Listing(title, f"{extent}All of them are in tables/{name}.csv.", shown.head(MOST_LISTED))
        for title, name, shown in (
            (
                "Links",
                "link",
                links.drop(columns=["split", "behaviour_split", "held_fixed", "among"]),
            ),
            ("Scores", "similarity", table[[*columns, "floor", "note"]]),
        )
        for extent in [f"The first {MOST_LISTED}. " * (len(shown) > MOST_LISTED)]
        if len(shown)
    ]
    return Page(
        title="Do these networks look alike, and behave alike?",
        subtitle=f"A twinlens comparison of {len(subjects)} subject{'s' * (len(subjects) > 1)} "
        f"on {table['rows'].max():,} rows.",
        findings=findings(table, links, measures) or ["No score is defined on these inputs."],
        warnings=list(warnings),
        figures=list(_figures(table, links, measures)),
        listings=listings,
    )


def findings(table: pd.DataFrame, links: pd.DataFrame, measures: Declarations) -> list[str]:
    sentences = []
    for measure, cells in table.dropna(subset="value").groupby("measure", sort=False):
        ranked = cells.sort_values("value", ascending=is_distance(measures, str(measure)))
        best = ranked.iloc[0]
        a, b = (
            best[f"model_{side}"]
            + f"/{best[f'component_{side}']}" * (best["component_a"] != LOGITS)
            for side in "ab"
        )
        floor = "" if pd.isna(best["floor"]) else f" ({best['floor']:.3g} with rows shuffled)"
        if len(ranked) == 1:
            sentences.append(f"By {measure}, {a} and {b} score {best['value']:.3g}{floor}.")
        else:
            sentences.append(
                f"By {measure}, the most alike are {a} and {b}, at {best['value']:.3g}{floor}; "
                f"the least alike score {ranked['value'].iloc[-1]:.3g}."
            )
    for behaviour, family in links.groupby("behaviour", sort=False):
        if best_link := strongest(family):
            sentences.append(f"As a predictor of {behaviour}, {best_link}")
    return sentences


def _figures(table: pd.DataFrame, links: pd.DataFrame, measures: Declarations) -> Iterator[Figure]:
    def file_name(label: str) -> str:
        return re.sub(r"[^A-Za-z0-9_]+", "-", label)[:100]

    for measure, cells in table.groupby("measure", sort=False):
        name = str(measure)
        if cells["value"].notna().any():
            yield Figure(
                f"scores_{file_name(name)}",
                name,
                f"{measures[name]['summary']} Grey marks an empty cell, or in a list the score "
                "with rows shuffled; a line is a 95% interval.",
                comparison_figures.scores(cells, name, distance=is_distance(measures, name)),
            )
    if len(tested := links.dropna(subset="correlation")):
        behaviour = tested["behaviour"].iloc[0]
        for name in tested["measure"].unique():
            yield Figure(
                f"link_{file_name(name)}",
                f"Does {name} predict {behaviour}?",
                "Each point is a pair of subjects.",
                comparison_figures.link(table, name, behaviour),
            )
