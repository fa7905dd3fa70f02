"""A comparison's report."""

import re
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from twinlens.errors import counted
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.measures.registry import kind_of
from twinlens.lens.report import figures, summary
from twinlens.lens.report.figures import of_pairs
from twinlens.lens.report.page import Listing, Page
from twinlens.lens.report.style import Figure
from twinlens.lens.report.summary import MOST_LISTED
from twinlens.lens.stats.mantel import FEWEST_MODELS
from twinlens.lens.subjects import LOGITS


def comparison_page(
    table: pd.DataFrame,
    links: pd.DataFrame,
    disagreements: pd.DataFrame,
    parting: pd.DataFrame,
    measures: Declarations,
    warnings: Sequence[str],
    readings: Mapping[str, str],
) -> Page:
    subjects = dict.fromkeys([*table["model_a"], *table["model_b"]])
    findings = list(_likeness(labelled(table), measures))
    findings += summary.findings_on_behaviour(table, parting, links)
    if 1 < len(subjects) < FEWEST_MODELS and (table["component_a"] == LOGITS).any():
        findings.append(
            f"Testing whether likeness inside explains behaviour takes {FEWEST_MODELS} subjects "
            "or more: add other seeds, checkpoints or models."
        )
    matches = summary.best_matches(table, measures)
    link_columns = links.drop(
        columns=["split", "behaviour_split", "held_fixed", "among", "p_least"]
    )
    listings = [
        Listing("Each layer's best match", "From tables/similarity.csv.", matches),
        Listing(
            "Where they disagree most",
            "The inputs on which each most prefers its own prediction to the other's: gap is that "
            "preference in log-odds, and differing the share of the input's predictions that "
            "differ. The predictions shown are those at the position of the widest gap.",
            disagreements,
        ),
        Listing("Links", "From tables/link.csv.", link_columns),
    ]
    return Page(
        title="Do these networks look alike, and behave alike?",
        subtitle=f"A twinlens comparison of {counted(len(subjects), 'subject')} "
        f"on {table['rows'].max():,} rows.",
        findings=findings or ["No score is defined on these inputs."],
        warnings=list(warnings),
        readings=dict(readings),
        figures=[*_figures(labelled(table), links, measures), *of_pairs(parting)],
        listings=[_cut(listing) for listing in listings if len(listing.table)],
    )


def _cut(listing: Listing) -> Listing:
    if len(listing.table) <= MOST_LISTED:
        return listing
    caption = f"{listing.caption} These are the first {MOST_LISTED}."
    return Listing(listing.title, caption, listing.table.head(MOST_LISTED))


def _likeness(table: pd.DataFrame, measures: Declarations) -> Iterator[str]:
    itself = (table["model_a"] == table["model_b"]) & (table["component_a"] == table["component_b"])
    layers = table[(table["component_a"] != LOGITS) & ~itself].dropna(subset="value")
    for measure, cells in layers.groupby("measure", sort=False):
        ranked = cells.sort_values("value", ascending=is_distance(measures, str(measure)))
        best = ranked.iloc[0]
        a, b = (f"{best[f'model_{side}']}/{best[f'component_{side}']}" for side in "ab")
        floor = "" if pd.isna(best["floor"]) else f" ({best['floor']:z.3f} with rows shuffled)"
        if len(ranked) == 1:
            yield f"By {measure}, {a} and {b} score {best['value']:z.3f}{floor}."
        else:
            yield (
                f"By {measure}, the most alike layers are {a} and {b}, at {best['value']:z.3f}"
                f"{floor}; the least alike score {ranked['value'].iloc[-1]:z.3f}."
            )


def _figures(table: pd.DataFrame, links: pd.DataFrame, measures: Declarations) -> Iterator[Figure]:
    """Those of representations are each shown when their measure is picked."""
    tested = links.dropna(subset="correlation")
    for measure, cells in table.groupby("measure", sort=False):
        name, outputs = str(measure), kind_of(measures, str(measure)).behavioural
        file = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:100]
        if cells["value"].notna().any():
            yield Figure(
                f"scores_{file}",
                name,
                f"{measures[name]['summary']} Point at a score for its interval and its floor.",
                figures.scores(cells, name, distance=is_distance(measures, name)),
                choice="" if outputs else name,
            )
        if name in set(tested["measure"]):
            behaviour = tested["behaviour"].iloc[0]
            yield Figure(
                f"link_{file}",
                f"Does {name} predict {behaviour}?",
                "Each point is a pair of subjects.",
                figures.link(table, name, behaviour),
                choice=name,
            )
