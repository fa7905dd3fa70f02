"""What makes a mark readable: its tooltip, and its entry in a legend."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt
import pandas as pd

from twinlens.lens.report.style import GREY, INK, Chart, palette

SOLID, DASHED = (1, 0), (4, 3)
TICK = "M-0.22,-1.4H0.22V1.4H-0.22Z"
"""A shape for a filled point: a short upright line."""

INTERVAL = "95% interval"


def intervals(table: pd.DataFrame, low: str = "low", high: str = "high") -> list[str]:
    """Each row's interval in words, as the `interval` column that `tooltip` shows."""
    return [
        "none" if pd.isna(start) else f"{start:z.3f} to {end:z.3f}"
        for start, end in zip(table[low], table[high], strict=True)
    ]


def tooltip(
    names: Mapping[str, str], value: str = "value", title: str = "Score", *, interval: bool = True
) -> list[alt.Tooltip]:
    """Whose mark it is, from fields to their titles, then its value and its `interval` column.

    `value` may be an aggregate, such as `mean(value)`. Vega-Lite writes the titles into code, so
    they must not hold a user's text.
    """
    lines = [alt.Tooltip(f"{field}:N", title=heading) for field, heading in names.items()]
    lines.append(alt.Tooltip(f"{value}:Q", title=title, format=".3f"))
    if interval:
        lines.append(alt.Tooltip("interval:N", title=INTERVAL))
    return lines


def colour(
    field: str, title: str, names: Sequence[Any], drawn: Iterable[Any], *, ordered: bool = False
) -> alt.Color:
    """Each of `names` has one colour in every figure, and the legend lists only those `drawn`."""
    present = set(drawn)
    legend = alt.Legend(values=[name for name in names if name in present], symbolLimit=0)
    scale = palette(list(names), ordered=ordered)
    return alt.Color(f"{field}:N", title=title, scale=scale, legend=legend)


def keyed_line(
    layer: Chart, label: str, dashes: Mapping[str, Sequence[int]], stroke: str = INK
) -> Chart:
    """A layer of lines or rules, with an entry in the legend.

    `dashes` has the label of every such layer in the figure, and `stroke` colours their keys.
    """
    scale = alt.Scale(domain=list(dashes), range=[list(dash) for dash in dashes.values()])
    legend = alt.Legend(title=None, symbolType="stroke", symbolStrokeColor=stroke, symbolSize=300)
    key = alt.StrokeDash("line_key:N", scale=scale, legend=legend)
    return layer.transform_calculate(line_key=json.dumps(label)).encode(key)


def keyed_point(layer: Chart, label: str, shapes: Mapping[str, str], fill: str = GREY) -> Chart:
    """As `keyed_line`, for a layer of `mark_point`."""
    scale = alt.Scale(domain=list(shapes), range=list(shapes.values()))
    legend = alt.Legend(title=None, symbolFillColor=fill)
    key = alt.Shape("point_key:N", scale=scale, legend=legend)
    return layer.transform_calculate(point_key=json.dumps(label)).encode(key)
