"""A comparison's report."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import pandas as pd

from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.report import figures, summary
from twinlens.lens.report.behaviour_chart import behaviour_chart, in_panels, with_behaviour
from twinlens.lens.report.explorer import explorer
from twinlens.lens.report.leaderboard_chart import leaderboard_figure
from twinlens.lens.report.page import Page
from twinlens.lens.report.parting_chart import parting_figure, parting_rows
from twinlens.lens.report.style import Figure, drawable, label_of
from twinlens.lens.report.terms import glossary
from twinlens.lens.stats.mantel import FEWEST_MODELS, TRUSTED_MODELS


def comparison_page(
    tables: Mapping[str, pd.DataFrame],
    measures: Declarations,
    warnings: Sequence[str],
    readings: Mapping[str, str],
    origins: Mapping[str, str],
    texts: int,
) -> Page:
    table, links, ranked = tables["similarity"], tables["link"], tables["leaderboard"]
    cells = figures.prepared(labelled(table), measures)
    findings = summary.findings(table, tables["parting"], links, tables["noise_ceiling"], measures)
    subjects, needed = len(summary.subjects_of(cells)), _fewest_to_rank(ranked)
    if not (table["component_a"] == LOGITS).any():
        findings.append("No outputs were compared, so this does not show how the models behave.")
    elif 1 < subjects < FEWEST_MODELS:
        findings.append(
            f"Testing whether similarity predicts behaviour takes {FEWEST_MODELS} subjects or "
            "more. To test it, add other seeds, checkpoints or models."
        )
    elif len(ranked) and subjects < needed:
        findings.append(f"Ranking these measures takes {needed} subjects, so no ranking is shown.")
    files = list(_scores(cells, drawable(links), measures))
    if len(rows := parting_rows(tables["parting"])):
        shown = rows["panel"].isin(rows["panel"].unique()[: figures.MOST_PANELS])
        files.append(parting_figure(rows[shown]))
    drawn = [
        *(_leaderboards(ranked) if len(ranked) and subjects >= needed else ()),
        *(replace(figure, in_page=False) for figure in files),  # the page has menus for these
    ]
    return Page(
        title=summary.headline(cells),
        subtitle=summary.compared(cells, origins, texts),
        glossary=glossary(measures),
        findings=findings,
        warnings=list(warnings),
        readings=dict(readings),
        figures=list(named_apart(drawn)),
        explorer=explorer(cells, tables, measures),
    )


def _fewest_to_rank(ranked: pd.DataFrame) -> int:
    """Enough subjects for intervals, and for the best of so many tries to be told from chance."""
    tries = len(ranked[["component", "measure"]].drop_duplicates())
    return next(n for n in count(TRUSTED_MODELS) if tries / math.factorial(n) < summary.SIGNIFICANT)


def named_apart(drawn: Sequence[Figure]) -> Iterator[Figure]:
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
    for (split, other, behaviour), own in table.groupby(
        ["split", "behaviour_split", "behaviour"], sort=False
    ):
        name, target = f"leaderboard{_on(other, '_')}", f"{behaviour}{_on(other)}"
        taken = f"for every pair of subjects{_on(split)}"
        yield from leaderboard_figure(name, own, {"": "All pairs"}, target, taken)


def _scores(cells: pd.DataFrame, links: pd.DataFrame, measures: Declarations) -> Iterator[Figure]:
    leading = summary.leading_links(links)
    for measure, declared in measures.items():
        name, caption = label_of(measure), declared["summary"]
        if (own := cells[cells["measure"] == name])["value"].isna().all():
            continue
        together = figures.by_set(own) if own["split"].nunique() > 1 else None
        if together:
            yield Figure(f"sets_{name}", f"{name} on each set of inputs", caption, together)
        if not together or (own["component_a"] != own["component_b"]).any():
            scale = figures.colour_scale(own, distance=is_distance(measures, measure))
            for split, part in own.groupby("split", sort=False):
                chart = figures.scores(part, scale)
                yield Figure(f"scores_{name}{_on(split, '_')}", name + _on(split), caption, chart)
        tested = leading[leading["measure"] == name].drop_duplicates("behaviour_split")
        for split, other, behaviour in tested[["split", "behaviour_split", "behaviour"]].to_numpy():
            outputs = cells[(cells["measure"] == behaviour) & (cells["split"] == other)]
            points = with_behaviour(own[own["split"] == split], outputs, links)
            points = in_panels(points, points["component_a"])
            x_title, y_title = name + _on(split), behaviour + _on(other)
            yield Figure(
                f"link_{name}{_on(other, '_')}",
                f"Does {x_title} predict {y_title}?",
                "Each point is a pair of subjects, and each panel is a layer.",
                figures.filled(behaviour_chart(x_title, y_title), points),
            )
