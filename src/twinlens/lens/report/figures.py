"""Figures of scores between subjects."""

from itertools import pairwise

import altair as alt
import pandas as pd

from twinlens.lens.report.marks import (
    INTERVAL,
    SOLID,
    TICK,
    colour,
    intervals,
    keyed_line,
    keyed_point,
    tooltip,
)
from twinlens.lens.report.style import (
    ACCENT,
    INK,
    MISSING,
    Chart,
    data,
    drawable,
    label_of,
    score,
    styled,
)

MOST_PANELS = 12
_SCORE, _FLOOR, _NO_SCORE = "Score", "Floor (rows shuffled)", "No score"
_SIDES = {
    "model_a": "Subject A",
    "component_a": "Layer of A",
    "model_b": "Subject B",
    "component_b": "Layer of B",
}


def _tooltip(cells: pd.DataFrame, **more: str) -> list[alt.Tooltip]:
    lines = tooltip(_SIDES | more)
    if cells["floor"].notna().any():
        lines.append(score("floor", "Floor"))
    if (cells["note"] != "").any():
        lines.append(alt.Tooltip("note:N", title="Note"))
    return lines


def _shown(cells: pd.DataFrame) -> pd.DataFrame:
    """Each mark gets a `description`, or Vega-Lite would write the axes' titles into code."""
    names = cells["model_a"] + "/" + cells["component_a"] + " and " + cells["model_b"]
    said = names + "/" + cells["component_b"] + ": " + cells["value"].map("{:.3f}".format)
    shown = cells.drop(columns=["step_a", "step_b", "split", "options", "measure"])
    return shown.assign(said=said, interval=intervals(cells))


def colour_domain(cells: pd.DataFrame, *, distance: bool) -> list[float]:
    """The ends of a colour scale that all of these scores can share."""
    values = cells["value"].dropna()
    if values.empty or (not distance and values.between(0, 1).all()):
        return [0, 1]
    return [float(values.min()), float(values.max())]


def _heat_map(
    cells: pd.DataFrame, measure: str, rows: str, columns: str, scale: alt.Scale
) -> Chart:
    """Labels keep the order in which the table has them, which is forward order."""
    across, down = (list(cells[field].unique()) for field in (columns, rows))
    step = alt.Step(max(10, min(40, 400 // max(len(across), len(down)))))
    shown = _shown(cells)
    chart = (
        alt.Chart(data(shown), width=step, height=step)
        .mark_rect(invalid="show")
        .encode(
            alt.X(f"{columns}:N", scale=alt.Scale(domain=across)).axis(labelAngle=-45),
            alt.Y(f"{rows}:N", scale=alt.Scale(domain=down)),
            alt.Color("value:Q", title=measure, scale=scale),
            description="said:N",
            tooltip=_tooltip(cells),
        )
    )
    if cells["value"].notna().all():
        return chart
    # An encoding that changes nothing, for the sake of its legend.
    legend = alt.Legend(
        title=None, values=[_NO_SCORE], symbolType="square", symbolFillColor=MISSING
    )
    opaque = alt.Scale(domain=[_SCORE, _NO_SCORE], range=[1, 1])
    return chart.transform_calculate(
        state=f"isValid(datum.value) ? '{_SCORE}' : '{_NO_SCORE}'"
    ).encode(alt.Opacity("state:N", scale=opaque, legend=legend))


def _estimates(base: Chart, cells: pd.DataFrame, title: str) -> Chart:
    """A dot for each score, with its interval and its floor if there are such."""
    scale, floors = alt.Scale(zero=False, nice=False, padding=10), cells["floor"].notna().any()
    shapes = {_SCORE: "circle", _FLOOR: TICK} if floors else {_SCORE: "circle"}

    def points(field: str, label: str) -> Chart:
        marks = base.mark_point(color=INK, filled=True, size=50, opacity=1)
        x = alt.X(f"{field}:Q", title=title, scale=scale)
        return keyed_point(marks.encode(x), label, shapes, INK)

    layers = [points("floor", _FLOOR)] if floors else []
    if cells["low"].notna().any():
        ends = alt.X("low:Q", title=title, scale=scale), alt.X2("high:Q")
        rules = base.mark_rule(color=INK).encode(*ends)
        layers.append(keyed_line(rules, INTERVAL, {INTERVAL: SOLID}))
    return alt.layer(*layers, points("value", _SCORE))


def _profile(cells: pd.DataFrame, measure: str) -> Chart:
    """One score for each pair and component: the value, its interval and its floor."""
    pair = cells["model_a"] + " and " + cells["model_b"]
    several = cells["component_a"].nunique() > 1
    cells = cells.assign(label=pair + ": " + cells["component_a"] if several else pair)
    y = alt.Y("label:N", title=None, scale=alt.Scale(domain=list(cells["label"].unique())))
    base = alt.Chart(data(_shown(cells)), width=360).encode(
        y.axis(labelLimit=400),
        description="said:N",
        tooltip=_tooltip(cells),
    )
    return _estimates(base, cells, measure)


def series(cells: pd.DataFrame) -> tuple[dict[tuple[str, str], str], str] | None:
    """If the pairs form a chain or share one subject: each one's place, and the axis title."""
    first_seen: dict[frozenset[str], tuple[str, str]] = {}
    for pair in zip(cells["model_a"], cells["model_b"], strict=True):
        first_seen.setdefault(frozenset(pair), pair)
    pairs = list(first_seen.values())
    if len(pairs) < 2:
        return None
    if all(first[1] == second[0] for first, second in pairwise(pairs)):
        return {pair: pair[1] for pair in pairs}, "Each subject, against the one before"
    for hub in set.intersection(*map(set, pairs)):
        return {(a, b): b if a == hub else a for a, b in pairs}, f"Each subject, against {hub}"
    return None


def _curves(
    cells: pd.DataFrame, measure: str, places: dict[tuple[str, str], str], title: str
) -> Chart:
    """A line for each layer along a series, in the order that each pair was first scored."""
    pairs = zip(cells["model_a"], cells["model_b"], strict=True)
    cells = cells.assign(place=[places.get(pair, "") for pair in pairs]).query("place != ''")
    layers, drawn = list(cells["component_a"].unique()), cells.dropna(subset="value")
    return (
        alt.Chart(data(_shown(cells)), width=max(360, 24 * len(places)), height=260)
        .mark_line(point=True)
        .encode(
            alt.X("place:O", title=title).scale(domain=list(places.values())).axis(labelAngle=-45),
            alt.Y("value:Q", title=measure).scale(zero=False),
            colour("component_a", "Layer", layers, drawn["component_a"], ordered=True),
            description="said:N",
            tooltip=_tooltip(cells),
        )
    )


def scores(
    cells: pd.DataFrame, measure: str, *, distance: bool, domain: list[float] | None = None
) -> Chart:
    """One measure's cells: layers against layers, curves, a list, or models against models.

    `domain` gives the ends of a colour scale that is shared with other figures.
    """
    cells, measure = drawable(cells), label_of(measure)
    domain = domain or colour_domain(cells, distance=distance)
    scale = alt.Scale(scheme="viridis", reverse=distance, domain=domain)
    pairs = cells.groupby(["model_a", "model_b"], sort=False)
    crossed = cells["component_a"] != cells["component_b"]
    matching = cells[~crossed]
    if crossed.any() and (pairs.ngroups <= MOST_PANELS or crossed.all()):
        panels = []
        for (a, b), part in list(pairs)[:MOST_PANELS]:
            panel = _heat_map(part, measure, "component_a", "component_b", scale)
            panel.encoding.y.title, panel.encoding.x.title = str(a), str(b)
            panels.append(panel)
    elif along := series(matching):
        return styled(_curves(matching, measure, *along))
    elif len(matching) <= 40:
        return styled(_profile(matching, measure))
    else:
        panels = []
        for component, part in matching.groupby("component_a", sort=False):
            panel = _heat_map(part, measure, "model_a", "model_b", scale)
            panel.encoding.y.title = panel.encoding.x.title = "Model"
            panels.append(panel.properties(title=str(component)))
    chart = panels[0] if len(panels) == 1 else alt.concat(*panels, columns=2)
    return styled(chart).configure_scale(invalid={"color": {"value": MISSING}})


def by_set(cells: pd.DataFrame, measure: str) -> Chart | None:
    """The sets of inputs side by side, for like-named components. None if they are too many."""
    cells = drawable(cells[cells["component_a"] == cells["component_b"]])
    pair = cells["model_a"] + " and " + cells["model_b"]
    labels = cells["component_a"] if pair.nunique() == 1 else pair + ": " + cells["component_a"]
    if not 0 < labels.nunique() <= 40:
        return None
    sets, title = list(cells["split"].unique()), label_of(measure)
    shown = _shown(cells).assign(label=labels, inputs=cells["split"])
    base = alt.Chart(data(shown), width=360, height=alt.Step(max(6, 20 // len(sets)))).encode(
        alt.Y("label:N", title=None).scale(domain=list(labels.unique())).axis(labelLimit=400),
        alt.YOffset("inputs:N").scale(domain=sets),
        colour("inputs", "Inputs", sets, cells.dropna(subset="value")["split"]),
        description="said:N",
        tooltip=_tooltip(cells, inputs="Inputs"),
    )
    return styled(_estimates(base, cells, title))


def link(inside: pd.DataFrame, outside: pd.DataFrame, measure: str, behaviour: str) -> Chart:
    """Each pair's behavioural score against its representational one, for each component."""
    inside = inside[inside["component_a"] == inside["component_b"]]
    keys = ["model_a", "model_b"]
    inside, outside = (cells.assign(interval=intervals(cells)) for cells in (inside, outside))
    points = inside[[*keys, "component_a", "value", "interval"]].merge(
        outside[[*keys, "value", "interval"]], on=keys, suffixes=("", "_outside")
    )
    points = drawable(points).assign(place=pd.factorize(points["component_a"])[0])
    measure, behaviour = label_of(measure), label_of(behaviour)
    chart = (
        alt.Chart(data(points), width=200, height=180)
        .mark_circle(size=50, color=ACCENT, opacity=0.75)
        .encode(
            alt.X("value:Q", title=measure).scale(zero=False, padding=10).axis(tickCount=4),
            alt.Y("value_outside:Q", title=behaviour).scale(zero=False, padding=10),
            description="model_a:N",
            tooltip=[
                *tooltip({"model_a": "Subject A", "model_b": "Subject B"}, title="Inside"),
                score("value_outside", "Behaviour"),
                alt.Tooltip("interval_outside:N", title=f"Its {INTERVAL}"),
            ],
        )
        .facet(alt.Facet("component_a:N", sort=alt.EncodingSortField("place", "min")), columns=4)
    )
    return styled(chart.resolve_axis(x="independent"))
