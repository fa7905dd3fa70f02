"""The figure of a leaderboard."""

from collections.abc import Iterator, Mapping

import altair as alt
import pandas as pd

from twinlens.lens.report.marks import INTERVAL, SOLID, intervals, keyed_line, tooltip
from twinlens.lens.report.style import (
    ACCENT,
    CATEGORIES,
    INK,
    Figure,
    data,
    drawable,
    label_of,
    styled,
)

MOST_CLASSIC = 10


def leaderboard_figure(
    name: str, table: pd.DataFrame, titles: Mapping[str, str], target: str, taken: str
) -> Iterator[Figure]:
    """Each measure at its best component. `titles` names a panel for each ending of the columns,
    and `taken` says on which inputs and pairs."""
    rivals = "outputs, or width" if "width" in set(table["measure"]) else "outputs"
    compares = {"role": "function", "classic": "activations", "rival": rivals}
    table = drawable(table)
    table = table.assign(
        label=table["measure"] + (" of " + table["component"]).where(table["kind"] != "rival", "")
    )
    best = table.drop_duplicates("measure")
    classic = (best["kind"] == "classic") & (best["measure"] != "cka")
    best = best[~classic | (classic.cumsum() <= MOST_CLASSIC)]
    ends = ("correlation", "low", "high")
    shown = pd.concat(
        best[["label", "models"]].assign(
            kind=best["kind"].map(compares),
            panel=title,
            **{end: best[end + suffix] for end in ends},
        )
        for suffix, title in titles.items()
    ).dropna(subset="correlation")
    if shown.empty:
        return
    shown = shown.assign(interval=intervals(shown))
    scale, title = alt.Scale(domain=[-1, 1]), f"Spearman's ρ with {label_of(target)}"
    axis = alt.Axis(values=[-1, -0.5, 0, 0.5, 1])
    colours = dict(zip(compares.values(), [CATEGORIES[1], ACCENT, INK], strict=True))
    drawn = [kind for kind in colours if kind in set(shown["kind"])]
    kinds = alt.Scale(domain=drawn, range=[colours[kind] for kind in drawn])
    base = alt.Chart(width=300, height=alt.Step(18)).encode(
        alt.Y("label:N", title=None, sort=list(best["label"])).axis(grid=True, labelLimit=320),
        alt.Color("kind:N", title="It compares", scale=kinds),
        description="label:N",
        tooltip=tooltip({"label": "Measure", "models": "Models"}, "correlation", "ρ"),
    )
    layers = []
    if shown["low"].notna().any():
        low = alt.X("low:Q", title=title, scale=scale, axis=axis)
        rules = base.mark_rule().encode(low, alt.X2("high:Q"))
        layers.append(keyed_line(rules, INTERVAL, {INTERVAL: SOLID}))
    x = alt.X("correlation:Q", title=title, scale=scale, axis=axis)
    chart = alt.layer(*layers, base.mark_circle(size=55, opacity=1).encode(x))
    columns = alt.Column("panel:N", sort=list(titles.values()))
    yield Figure(
        name,
        f"Which measure best predicts {target}?",
        f"Each measure is computed {taken}. It is shown at its best component, with a 95% interval "
        f"from resampling the models. The best of {len(table)} correlations tends to be high by "
        "chance, so the folder's tables/leaderboard.csv lists them all with adjusted p-values.",
        styled(chart.facet(column=columns, data=data(shown))),
    )
