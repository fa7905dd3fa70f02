"""Charts of scores between subjects, each defined once for `.plot()`, the files and the page.

A chart is laid out for classified scores, but holds none until `filled`. The page fills it with
whichever of them its menus choose.
"""

import json
from collections.abc import Mapping
from itertools import pairwise

import altair as alt
import pandas as pd

from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.report.digits import ROUNDING
from twinlens.lens.report.marks import (
    DASHED,
    INTERVAL,
    SOLID,
    TICK,
    colour,
    keyed_line,
    keyed_point,
)
from twinlens.lens.report.matches import classified
from twinlens.lens.report.packs import BASELINE_DECIMALS
from twinlens.lens.report.style import ACCENT, INK, MISSING, Chart, data, drawable, styled

MOST_PANELS = 12
ROWS = alt.NamedData("rows")
"""Stands for a chart's rows until it is filled."""
_MOST_DOTS = 40
_SCORE, _BASELINE, _NO_SCORE = "Score", "Shuffled baseline", "No score"


def prepared(scores: pd.DataFrame, measures: Declarations) -> pd.DataFrame:
    """Labelled scores, with all that the charts here read."""
    cells = drawable(classified(scores.drop(columns=["step_a", "step_b", "options"]), measures))
    return cells.assign(state=cells["value"].notna().map({True: _SCORE, False: _NO_SCORE}))


def filled(chart: Chart, rows: pd.DataFrame) -> Chart:
    return styled(chart.properties(data=data(rows)))


def score_text(field: str, decimals: str = "decimals") -> str:
    """A Vega expression for one column's number, with as many decimals as another column says."""
    return f"format(datum.{field}, '.' + datum['{decimals}'] + 'f')"


def described_marks(lines: Mapping[str, str], **size: object) -> Chart:
    """Marks whose tooltip names the two layers, and then has `lines`, from headings to expressions.

    Each mark also has a description, or Vega-Lite would write the axes' titles into code.
    """
    tooltip = {
        "A": "datum.model_a + ' / ' + datum.component_a",
        "B": "datum.model_b + ' / ' + datum.component_b",
        **lines,
    }
    fields = {f"line_{place}": line for place, line in enumerate(tooltip.values())}
    score = f"(isValid(datum.value) ? {score_text('value')} : 'none')"
    description = f"datum.line_0 + ' and ' + datum.line_1 + ': ' + {score}"
    titled = [
        alt.Tooltip(f"{field}:N", title=heading)
        for field, heading in zip(fields, tooltip, strict=True)
    ]
    return (
        alt.Chart(ROWS, **size)  # type: ignore[arg-type]
        .transform_calculate(**fields, description=description)
        .encode(description="description:N", tooltip=titled)
    )


def _score_marks(**size: object) -> Chart:
    interval = f"{score_text('low')} + ' to ' + {score_text('high')}"
    lines = {
        "Inputs": "datum.split",
        "Score": f"isValid(datum.value) ? {score_text('value')} : 'none'",
        INTERVAL: f"isValid(datum.low) ? {interval} : 'none'",
        _BASELINE: f"isValid(datum.floor) ? format(datum.floor, '.{BASELINE_DECIMALS}f') : ''",
        "Note": "datum.note",
    }
    return described_marks(lines, **size)


def score_scale() -> alt.Scale:
    return alt.Scale(zero=False, nice=False, padding=12)


def _coloured_by_set(base: Chart, cells: pd.DataFrame) -> Chart:
    sets, drawn = list(cells["split"].unique()), cells.dropna(subset="value")["split"]
    if len(sets) == 1:
        return base.encode(color=alt.value(ACCENT))
    return base.encode(colour("split", "Inputs", sets, drawn))


def side_by_side(chart: Chart, cells: pd.DataFrame) -> Chart:
    """A panel for each set of inputs."""
    if cells["split"].nunique() == 1:
        return chart
    order = list(cells["split"].unique())
    return chart.facet(alt.Facet("split:N", sort=order), columns=2)


def colour_scale(cells: pd.DataFrame, *, distance: bool) -> alt.Scale:
    """A scale that spans these scores, with yellow for the most similar."""
    values = cells["value"].dropna()
    ends = [0.0, 1.0]
    if len(values) and values.max() - values.min() > ROUNDING:
        ends = [float(values.min()), float(values.max())]
    elif len(values):  # the scores are all the same, and their rounding is not to be magnified
        ends = [min(0.0, float(values.min())), max(1.0, float(values.max()))]
    return alt.Scale(scheme="viridis", reverse=distance, domain=ends)


def heat_map(cells: pd.DataFrame, of: str, titles: tuple[str, str], scale: alt.Scale) -> Chart:
    """Each `model` or each `component` against each, in the table's order, which is forward."""
    down, across = (list(cells[f"{of}_{side}"].unique()) for side in "ab")
    if set(down) == set(across):
        across = down
    size = max(12, min(110, 350 // max(len(across), len(down))))
    angle = -45 if size > 20 else -90
    chart = (
        _score_marks(width=alt.Step(size), height=alt.Step(size))
        .mark_rect(invalid="show")
        .encode(
            alt.Y(f"{of}_a:N", title=titles[0]).scale(domain=down),
            alt.X(f"{of}_b:N", title=titles[1]).scale(domain=across).axis(labelAngle=angle),
            alt.Color("value:Q", title=cells["measure"].iloc[0], scale=scale),
        )
    )
    if cells["value"].notna().all():
        return chart
    # An encoding that changes nothing, for the sake of its legend.
    key = alt.Legend(title=None, values=[_NO_SCORE], symbolType="square", symbolFillColor=MISSING)
    opaque = alt.Scale(domain=[_SCORE, _NO_SCORE], range=[1, 1])
    return chart.encode(alt.Opacity("state:N", scale=opaque, legend=key))


def curve(points: pd.DataFrame) -> Chart:
    """One pair's scores through the layers, with a line for each set of inputs."""
    if points.groupby(["model_a", "model_b"])["layer"].nunique().max() == 1:
        return _dots(points, "layer")
    layers = list(points["layer"].unique())
    x = alt.X("layer:N", title="Layer").scale(domain=layers, padding=0.3)
    base = _coloured_by_set(_score_marks(width=760, height=290), points).encode(
        x.axis(labelAngle=-35, labelOverlap=True, labelLimit=130)
    )

    def y(field: str) -> alt.Y:
        return alt.Y(f"{field}:Q", title=points["measure"].iloc[0], scale=score_scale())

    def line(layer: Chart, field: str, label: str, width: float) -> Chart:
        """The legend lists the lines that are drawn, and the score's label sorts first."""
        dashes = alt.StrokeDash("key:N").scale(range=[list(SOLID), list(DASHED)])
        key = dashes.legend(title=None, symbolStrokeColor=INK, symbolSize=300)
        keyed = layer.transform_calculate(key=json.dumps(label))
        return keyed.mark_line(strokeWidth=width).encode(y(field), key)

    # A baseline that lies far below would flatten the curve.
    spread = "(datum.top - datum.bottom)"
    near = f"{spread} < {ROUNDING} || abs(datum.top - datum.usual) < 5 * {spread}"
    baseline = base.transform_joinaggregate(
        top="max(value)", bottom="min(value)", usual="mean(floor)"
    ).transform_filter(f"isValid(datum.floor) && ({near})")
    return alt.layer(
        base.mark_area(opacity=0.2).encode(y("low"), y2="high:Q"),
        line(baseline, "floor", _BASELINE, 1.5),
        line(base, "value", f"Score, {INTERVAL}" if points["low"].notna().any() else _SCORE, 2.5),
        base.mark_circle(size=70, opacity=1).encode(y("value")),
    )


def _dots(cells: pd.DataFrame, label: str) -> Chart:
    """A row for each `label`: a dot for its score on each set, with any interval and baseline."""
    labels, sets = list(cells[label].unique()), cells["split"].nunique()
    row = max(20, 12 * sets, 120 // len(labels))
    base = _coloured_by_set(_score_marks(width=560, height=row * len(labels)), cells).encode(
        alt.Y(f"{label}:N", title=None).scale(domain=labels).axis(labelLimit=300, grid=True),
        alt.YOffset("split:N", sort=None),
    )

    def x(field: str) -> alt.X:
        title = cells["measure"].iloc[0]
        return alt.X(f"{field}:Q", title=title, scale=score_scale(), axis=alt.Axis(tickCount=6))

    drawn = {"floor": _BASELINE} if cells["floor"].notna().any() else {}
    shapes = {_SCORE: "circle"} | dict.fromkeys(drawn.values(), TICK)
    points = base.mark_point(filled=True, size=90, opacity=1)
    layers = [
        keyed_point(points.encode(x(field)), name, shapes, INK)
        for field, name in (drawn | {"value": _SCORE}).items()
    ]
    if cells["low"].notna().any():
        rules = base.mark_rule(strokeWidth=2).encode(x("low"), x2="high:Q")
        layers.insert(0, keyed_line(rules, INTERVAL, {INTERVAL: SOLID}))
    return alt.layer(*layers)


def series(cells: pd.DataFrame) -> tuple[Chart, pd.DataFrame] | None:
    """If the pairs form a chain or share one subject: a line for each layer, and its rows."""
    every = list(zip(cells["model_a"], cells["model_b"], strict=True))
    first_seen: dict[frozenset[str], tuple[str, str]] = {}
    for pair in every:
        first_seen.setdefault(frozenset(pair), pair)
    if len(pairs := list(first_seen.values())) < 2:
        return None
    if all(first[1] == second[0] for first, second in pairwise(pairs)):
        places, other = {pair: pair[1] for pair in pairs}, "the one before"
    elif hubs := set.intersection(*map(set, pairs)):
        other = hubs.pop()
        places = {(a, b): b if a == other else a for a, b in pairs}
    else:
        return None
    rows = cells.assign(place=[places.get(pair, "") for pair in every]).query("place != ''")
    layers, drawn = list(rows["component_a"].unique()), rows.dropna(subset="value")
    x = alt.X("place:O", title=f"Each subject, against {other}").scale(domain=list(places.values()))
    chart = _score_marks(width=760 // min(2, rows["split"].nunique()), height=290).encode(
        x.axis(labelAngle=-35, labelOverlap=True),
        alt.Y("value:Q", title=rows["measure"].iloc[0], scale=score_scale()),
        colour("component_a", "Layer", layers, drawn["component_a"], ordered=True),
    )
    return chart.mark_line(point=True), rows


def scores(cells: pd.DataFrame, scale: alt.Scale) -> Chart:
    """One measure on one set of inputs, in the chart that suits its pairs and layers."""
    cells = cells.assign(split="")
    pairs = cells.groupby(["model_a", "model_b"], sort=False)
    matching = cells[cells["component_a"] == cells["component_b"]]
    if pairs.ngroups == 1 and cells["on_curve"].all():
        return filled(curve(cells), cells)
    if len(matching) < len(cells) and (pairs.ngroups <= MOST_PANELS or matching.empty):
        panels = [
            heat_map(own, "component", (str(a), str(b)), scale).properties(data=data(own))
            for (a, b), own in list(pairs)[:MOST_PANELS]
        ]
    elif along := series(matching):
        return filled(*along)
    elif chart := by_set(matching):
        return chart
    else:
        panels = [
            heat_map(own, "model", ("Model", "Model"), scale).properties(data=data(own), title=name)
            for name, own in matching.groupby("component_a", sort=False)
        ]
    return styled(panels[0] if len(panels) == 1 else alt.concat(*panels, columns=2))


def by_set(cells: pd.DataFrame) -> Chart | None:
    """The sets of inputs together, for like-named components. None if they are too many."""
    cells = cells[cells["component_a"] == cells["component_b"]]
    labels = cells["model_a"] + " and " + cells["model_b"]
    if labels.nunique() == 1:
        return filled(curve(cells), cells)
    if cells["component_a"].nunique() > 1:
        labels += ": " + cells["component_a"]
    cells = cells.assign(label=labels)
    return filled(_dots(cells, "label"), cells) if 0 < labels.nunique() <= _MOST_DOTS else None


def plot(table: pd.DataFrame, measures: Declarations) -> Chart | None:
    """One measure's labelled scores. None if they are on several sets, and too many to show so."""
    cells = prepared(table, measures)
    if cells["split"].nunique() > 1:
        return by_set(cells)
    distance = is_distance(measures, table["measure"].iloc[0])
    return scores(cells, colour_scale(cells, distance=distance))
