"""A breakdown's figures, and its part of a page."""

from collections.abc import Iterator
from dataclasses import replace

import altair as alt
import pandas as pd

from twinlens.lens.declarations import Declarations
from twinlens.lens.links import labelled
from twinlens.lens.report import breakdown_summary
from twinlens.lens.report.comparison_page import named_apart
from twinlens.lens.report.marks import DASHED, colour, intervals, keyed_line, tooltip
from twinlens.lens.report.page import Listing, Page
from twinlens.lens.report.style import Chart, Figure, data, drawable, label_of, styled

MOST_PANELS, MOST_PAIRS, MOST_LEVELS = 12, 8, 40
_MOST_FIGURES, _MOST_LISTED = 12, 500
_WHOLE = "All rows together"


def with_levels(
    page: Page, table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations
) -> Page:
    """The page with the breakdown's findings, figures and table, if there is a breakdown."""
    if levels.empty:
        return page
    listed = breakdown_summary.listed_levels(table, levels, measures)
    caption = "Every score is in tables/breakdown.csv, in the saved folder."
    return replace(
        page,
        findings=[*page.findings, *breakdown_summary.stories(table, levels, measures)],
        figures=list(named_apart([*page.figures, *_figures(table, levels, measures)])),
        listings=[*page.listings, Listing("Scores by level", caption, listed.head(_MOST_LISTED))],
    )


def _figures(table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations) -> Iterator[Figure]:
    shown = breakdown_summary.summarised(table, levels, measures).dropna(subset="value")
    table, levels = labelled(table), labelled(levels)
    for by, name in shown[["by", "measure"]].drop_duplicates().head(_MOST_FIGURES).to_numpy():
        own = levels[(levels["by"] == by) & (levels["measure"] == name)]
        chart, left_out = level_chart(table, own, measures)
        yield Figure(
            f"breakdown_{by}_{name}",
            f"{label_of(name)} at each level of {label_of(by)}",
            "Each dot is the score of one level's rows alone, with its 95% interval if it has one. "
            f"The dashed line is the score of all the rows together.{left_out}",
            chart,
            section="Level by level",
        )


def level_chart(
    table: pd.DataFrame, levels: pd.DataFrame, measures: Declarations
) -> tuple[Chart, str]:
    """Of one measure and one property, from labelled tables; and a sentence on what is cut."""
    cells = breakdown_summary.beside_the_whole(table, levels, measures).dropna(subset="value")
    cells = drawable(cells)
    a, b = cells["component_a"], cells["component_b"]
    layers = a.where(a == b, a + " against " + b)
    cells = cells.assign(
        pair=cells["model_a"] + " and " + cells["model_b"],
        panel=layers.where(cells["split"] == "", layers + " on " + cells["split"]),
        interval=intervals(cells),
    )
    left_out = ""
    for column, most in (("panel", MOST_PANELS), ("pair", MOST_PAIRS), ("level", MOST_LEVELS)):
        if len(names := cells[column].unique()) > most:
            cells = cells[cells[column].isin(names[:most])]
            left_out += f" Only the first {most} of the {len(names):,} {column}s are drawn."

    order, pairs = level_order(cells), list(cells["pair"].unique())
    x = alt.X("level:O", title=cells["by"].iloc[0]).scale(domain=order).axis(labelAngle=-40)
    title = cells["measure"].iloc[0]
    y = alt.Y("value:Q", title=title).scale(zero=False)
    names_of = {"pair": "Pair", "level": "Level", "rows": "Rows"}
    base = alt.Chart(width=max(200, 22 * len(order)), height=170).encode(
        colour("pair", "Pair", pairs, pairs)
    )
    at_levels = base.encode(x, alt.XOffset("pair:N"), tooltip=tooltip(names_of))
    whole = base.mark_rule(opacity=0.7).encode(
        alt.Y("mean(whole):Q", title=title),
        tooltip=tooltip({"pair": "Pair"}, "mean(whole)", _WHOLE, interval=False),
    )
    panel = alt.layer(
        at_levels.mark_point(filled=True, size=45, opacity=1).encode(y),
        at_levels.mark_rule(aria=False).encode(alt.Y("low:Q", title=title), alt.Y2("high:Q")),
        keyed_line(whole, _WHOLE, {_WHOLE: DASHED}),
    )
    cells = cells.assign(place=pd.factorize(cells["panel"])[0])
    shown = ["pair", "panel", "place", "level", "rows", "value", "low", "high", "interval", "whole"]
    facet = alt.Facet("panel:N", sort=alt.EncodingSortField("place", op="min"))
    return styled(panel.facet(facet, data=data(cells[shown]), columns=3)), left_out


def level_order(cells: pd.DataFrame) -> list[str]:
    """As they come in the score that has the most of them, and then any others."""
    sizes = cells.groupby(breakdown_summary.KEYS)["level"].transform("size")
    return list(cells["level"].iloc[(-sizes.to_numpy()).argsort(kind="stable")].unique())
