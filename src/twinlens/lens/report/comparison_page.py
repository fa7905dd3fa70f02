"""A comparison's report."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import pandas as pd

from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.report import figures, summary
from twinlens.lens.report.explorer import explorer
from twinlens.lens.report.introduction import answer, opening
from twinlens.lens.report.leaderboard_chart import leaderboard_chart
from twinlens.lens.report.page import Page
from twinlens.lens.report.parting_chart import parting_of_pairs
from twinlens.lens.report.style import Figure
from twinlens.lens.report.terms import glossary
from twinlens.lens.stats.mantel import FEWEST_MODELS
from twinlens.lens.subjects import LOGITS


def comparison_page(
    tables: Mapping[str, pd.DataFrame],
    measures: Declarations,
    warnings: Sequence[str],
    readings: Mapping[str, str],
) -> Page:
    table, links = tables["similarity"], tables["link"]
    scores, subjects = labelled(table), {*table["model_a"].unique(), *table["model_b"].unique()}
    findings = summary.findings(table, tables["parting"], links, tables["noise_ceiling"], measures)
    if 1 < len(subjects) < FEWEST_MODELS and (table["component_a"] == LOGITS).any():
        findings.append(
            f"Testing whether likeness inside explains behaviour takes {FEWEST_MODELS} subjects "
            "or more: add other seeds, checkpoints or models."
        )
    # The page draws these from its menus instead.
    files = [*_scores(scores, links, measures), *parting_of_pairs(tables["parting"])]
    drawn = [
        *_leaderboards(tables["leaderboard"]),
        *(replace(figure, in_page=False) for figure in files),
    ]
    return Page(
        title="Do these networks look alike, and behave alike?",
        subtitle="A twinlens comparison.",
        opening=opening(scores),
        answer=answer(scores, links, measures),
        glossary=glossary(measures),
        findings=findings,
        warnings=list(warnings),
        readings=dict(readings),
        figures=list(_named_apart(drawn)),
        explorer=explorer(scores, tables, measures),
    )


def _named_apart(drawn: Sequence[Figure]) -> Iterator[Figure]:
    """With names that any file system takes, and tells apart."""
    taken: set[str] = set()
    for figure in drawn:
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", figure.name)[:120]
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        name = next(name for name in names if name.lower() not in taken)
        taken.add(name.lower())
        yield replace(figure, name=name)


def _on(split: object, joint: str = " on ") -> str:
    return f"{joint}{split}" if split else ""


def _leaderboards(table: pd.DataFrame) -> Iterator[Figure]:
    if table.empty:
        return
    for (split, other, behaviour), own in table.groupby(
        ["split", "behaviour_split", "behaviour"], sort=False
    ):
        if chart := leaderboard_chart(own, {"": "All pairs"}, f"{behaviour}{_on(other)}"):
            yield Figure(
                f"leaderboard{_on(other, '_')}",
                f"Which measure foretells disagreement{_on(other)}?",
                f"Each measure is taken{_on(split)} for every pair of subjects, and shown at its "
                "best component with a 95% interval that resamples subjects. The best of "
                f"{len(own)} tries is flattered by luck: the saved folder's "
                "tables/leaderboard.csv has them all, with p-values that allow for that.",
                chart,
            )


def _scores(table: pd.DataFrame, links: pd.DataFrame, measures: Declarations) -> Iterator[Figure]:
    leading = summary.leading_links(links)
    for name in measures:
        cells, distance = table[table["measure"] == name], is_distance(measures, name)
        caption = measures[name]["summary"]
        if cells["value"].isna().all():
            continue
        together = figures.by_set(cells, name) if cells["split"].nunique() > 1 else None
        if together:
            yield Figure(f"sets_{name}", f"{name} on each set of inputs", caption, together)
        if not together or (cells["component_a"] != cells["component_b"]).any():
            domain = figures.colour_domain(cells, distance=distance)
            for split, own in cells.groupby("split", sort=False):
                chart = figures.scores(own, name, distance=distance, domain=domain)
                yield Figure(f"scores_{name}{_on(split, '_')}", name + _on(split), caption, chart)
        for link in (
            leading[leading["measure"] == name].drop_duplicates("behaviour_split").itertuples()
        ):
            of_outputs = (table["measure"] == link.behaviour) & (
                table["split"] == link.behaviour_split
            )
            inside, outside = (
                name + _on(link.split),
                f"{link.behaviour!s}{_on(link.behaviour_split)}",
            )
            yield Figure(
                f"link_{name}{_on(link.behaviour_split, '_')}",
                f"Does {inside} predict {outside}?",
                "Each point is a pair of subjects.",
                figures.link(
                    cells[cells["split"] == link.split], table[of_outputs], inside, outside
                ),
            )
