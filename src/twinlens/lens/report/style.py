"""What every chart shares: its look, and the way that it is given data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from twinlens.support.terminal import printable

INK, GREY, ACCENT = "#1c2330", "#8a919c", "#0072b2"
NAVY, MISSING = "#12305e", "#d9dce1"
# Okabe and Ito's colours for colour-blind readers, with two dark ones for their yellow and black.
CATEGORIES = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#332288",
    "#553311",
]
_ORDERED = ["#f0b429", "#e8590c", "#b5306f", "#5f3dc4", NAVY]  # light to dark, even in grey
_GRID = "#eceef1"
DARK = {
    INK: "#e6e9ee",
    "#000": "#e6e9ee",  # Vega's own, for titles and legends
    ACCENT: "#3d9be0",
    MISSING: "#3a424f",
    _GRID: "#262d38",
    "#332288": "#9d8cff",
    "#553311": "#c9b79c",
    "#b5306f": "#e0559a",
    "#5f3dc4": "#9775fa",
    NAVY: "#9ccbff",
}
"""What a page in dark mode shows in place of each colour. Saved figures stay light."""

Chart = Any
"""Any of Altair's kinds of chart, which share no useful type."""


@dataclass(frozen=True)
class Figure:
    name: str
    """Its files are `figures/NAME.svg`, `.png` and `.pdf`."""
    title: str
    caption: str
    chart: Chart
    interactive: bool = False
    """It has controls, so it appears in the page only."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """Terms and their meanings, which fold away under the chart."""
    in_page: bool = True
    """If not, it is only written to its files."""
    section: str = "More figures"
    """The heading that it stands under, unless it is the one that the page opens on."""


def records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """The rows with all their digits, and with None for what JSON cannot hold."""
    known = table.notna() & ~table.isin([np.inf, -np.inf])
    return table.astype(object).where(known, None).to_dict("records")


def data(table: pd.DataFrame) -> Any:
    """The table as plain values, which Altair's limit of 5,000 rows does not apply to."""
    return {"values": records(table)}


def drawable(table: pd.DataFrame) -> pd.DataFrame:
    """With the characters that no image can hold written out, in names and notes alike."""
    written = {
        str(name): cells.map({text: label_of(text) for text in cells.unique() if type(text) is str})
        for name, cells in table.items()
        if pd.api.types.infer_dtype(cells) == "string"
    }
    return table.assign(**written)


def label_of(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def palette(names: list[Any], *, ordered: bool) -> alt.Scale:
    if len(names) > len(_ORDERED if ordered else CATEGORIES):
        return alt.Scale(domain=names, scheme=alt.SchemeParams("viridis", extent=[0.2, 0.95]))
    spread = {1: [4], 2: [1, 4], 3: [0, 2, 4], 4: [0, 1, 3, 4]}.get(len(names), range(5))
    return alt.Scale(domain=names, range=[_ORDERED[i] for i in spread] if ordered else CATEGORIES)


def score(column: str, title: str | None = None) -> alt.Tooltip:
    return alt.Tooltip(f"{column}:Q", title=title or column, format=".3f")


def styled(chart: Chart) -> Chart:
    return (
        chart.configure(font="Helvetica, Arial, Liberation Sans, sans-serif", background="white")
        .configure_view(stroke=None)
        .configure_scale(invalid={"color": {"value": MISSING}})
        .configure_facet(spacing=18)
        .configure_axis(
            labelFontSize=12,
            titleFontSize=13,
            titleFontWeight="normal",
            labelColor=INK,
            titleColor=INK,
            gridColor=_GRID,
            domainColor=GREY,
            tickColor=GREY,
            labelLimit=220,
        )
        .configure_header(labelFontSize=13, labelFontWeight="bold", labelColor=INK, title=None)
        .configure_legend(
            labelFontSize=12, titleFontSize=12, titleFontWeight="normal", symbolOpacity=1
        )
    )
