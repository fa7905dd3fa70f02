"""The figures of a check's page."""

from collections.abc import Iterator
from functools import partial

import altair as alt
import numpy as np
import pandas as pd

from twinlens.lens.attribution.table import BLOCK
from twinlens.lens.check.examples import FINITE
from twinlens.lens.report import figures
from twinlens.lens.report.check_axes import axis_range, is_rounding
from twinlens.lens.report.check_summary import Account
from twinlens.lens.report.check_verdict import FAILED, PASSED
from twinlens.lens.report.digits import percent
from twinlens.lens.report.style import (
    ACCENT,
    INK,
    MISSING,
    Chart,
    Figure,
    data,
    drawable,
    label_of,
    styled,
)

_DAMAGE_COLOUR = "#c2410c"
_MOST_POINTS = 300
_LAYER_CAPTIONS = {
    "relative_error": "The relative error is the distance between the two models' activations in "
    "a layer, as a share of the size of the reference's. It is 0 where they are the same.",
    "cosine": "A cosine similarity of 1 means that a layer's activations point the same way in "
    "both models.",
}


def check_figures(account: Account) -> list[Figure]:
    """A check that passed does not open on a search for the cause."""
    attribution = list(_attribution(account))
    scores = [*_layer_curves(account), *_example_curve(account)]
    return [*scores, *attribution] if account.status == PASSED else [*attribution, *scores]


def _attribution(account: Account) -> Iterator[Figure]:
    """Blocks × kinds of matrix, under a row for the whole blocks."""
    table, blocks = account.cause.table, account.cause.blocks
    if table.empty:
        return
    block_of = dict(zip(blocks["component"], blocks["module"], strict=True))
    block_of["hidden.0"] = "the embeddings"
    cells = table.assign(
        block=table["component"].map(block_of), kind=table["kind"].replace(BLOCK, "the whole block")
    )
    for name in ("block", "kind", "module"):
        cells[name] = cells[name].map(label_of)
    tooltip = [alt.Tooltip("module:N")]
    for name in ("share", "low", "high", "confirmed"):
        cells[f"{name}_text"] = [percent(x) if pd.notna(x) else "none" for x in cells[name]]
        tooltip.append(alt.Tooltip(f"{name}_text:N", title=name))

    cells["best_known"] = cells["confirmed"].fillna(cells["share"])
    kinds, block_order = list(cells["kind"].unique()), list(cells["block"].unique())
    scale = alt.Scale(
        type="sqrt",
        domain=[0, float(cells["best_known"].abs().max())],
        range=[MISSING, _DAMAGE_COLOUR if account.status == FAILED else ACCENT],
        interpolate="rgb",
        clamp=True,
    )
    step = max(12, min(60, 640 // len(block_order)))
    chart = (
        alt.Chart(data(cells), width=alt.Step(step), height=alt.Step(26))
        .mark_rect()
        .encode(
            alt.X("block:N", title="Block").scale(domain=block_order).axis(labelAngle=-60),
            alt.Y("kind:N", title=None).scale(domain=kinds),
            alt.Color("best_known:Q", title="Share", scale=scale, legend=alt.Legend(format=".1~%")),
            tooltip=tooltip,
        )
    )
    caption = (
        "Each cell is the share of the divergence that one block, or one of its weight matrices, "
        "causes. It is an estimate, unless it was confirmed by restoring those weights. The saved "
        "folder's tables/attribution.csv has both, and the intervals."
    )
    yield Figure("attribution", "Where the divergence comes from", caption, styled(chart))


def _layer_curves(account: Account) -> Iterator[Figure]:
    cells, culprit = figures.prepared(account.cells, account.measures), account.cause.blame.culprit
    for measure, caption in _LAYER_CAPTIONS.items():
        points = cells[cells["measure"] == measure].dropna(subset="value")
        if points.empty:
            continue
        scores = points[["value", "low", "high"]].to_numpy(float)
        places = [account.writer.decimal_places(measure, row) for row in scores.tolist()]
        points = points.assign(decimals=points["decimals"].clip(lower=np.array(places)))
        chart, title = figures.curve(points), "The cosine similarity of each layer"
        if measure == "relative_error":
            title = _error_title(account, points)
            if account.status != PASSED:
                points = points.assign(blamed=points["component_a"] == label_of(culprit or ""))
                ring = chart.layer[-1].mark_point(size=320, color=INK, strokeWidth=2)
                chart += ring.encode(color=alt.value(INK)).transform_filter(alt.datum.blamed)
        chart = _spanning(chart, _axis_range(account, measure, scores.ravel().tolist()))
        yield Figure(measure, title, caption, figures.filled(chart, points))


def _axis_range(account: Account, measure: str, scores: list[float]) -> list[float]:
    return axis_range(measure, scores, close_up=account.status == FAILED)


def _spanning(curve: Chart, ends: list[float]) -> Chart:
    """The curve, with unseen marks that stretch its axis of scores to these ends.

    The scores run up a curve, but across the chart of a single layer.
    """
    upright = curve.layer[-1].encoding.y.shorthand == "value:Q"
    channel = alt.YDatum if upright else alt.XDatum
    unseen = alt.Chart(figures.ROWS).mark_rule(opacity=0, strokeWidth=0, aria=False)
    for end in ends:
        curve += unseen.encode(channel(end, type="quantitative"))
    return curve


def _error_title(account: Account, points: pd.DataFrame) -> str:
    culprit, largest = account.cause.blame.culprit, points.iloc[points["value"].argmax()]
    is_drawn = culprit and label_of(culprit) in set(points["component_a"])
    if is_drawn and account.status != PASSED:
        return f"The {account.change_noun} begins at {culprit}"
    which = "Every layer that could be scored" if account.not_finite else "Every layer"
    if largest["value"] == 0:
        return f"{which} is the same"
    if is_rounding("relative_error", largest["value"]) and account.status != FAILED:
        return "Every layer is the same, apart from rounding"
    if account.status == PASSED:
        return "How close each layer is to the reference"
    return f"The relative error is greatest at {largest['component_a']}"


def _example_curve(account: Account) -> Iterator[Figure]:
    """The examples, from the least score to the greatest, by the first measure that they have."""
    examples = account.tables["examples"]
    measures = examples.columns.difference(["example", "text", "split", FINITE], sort=False)
    if measures.empty or _has_only_rounding_to_show(account, measure := measures[0]):
        return
    ordered = examples.dropna(subset=measure).sort_values(measure)
    points = pd.DataFrame({"value": ordered[measure], "example": ordered["example"]})
    points = points.assign(
        text=ordered["text"].str[:80], share=points["value"].rank(method="first", pct=True)
    )
    step = 1 + len(points) // _MOST_POINTS
    drawn = pd.concat([points[:-1:step], points[-1:]])
    write = partial(account.writer.score, measure)
    drawn = drawn.assign(score=drawn["value"].map(write))
    scale = alt.Scale(domain=_axis_range(account, measure, drawn["value"].tolist()), nice=True)
    chart = (
        alt.Chart(data(drawable(drawn)), width=620, height=260)
        .mark_line(point=True)
        .encode(
            alt.X("share:Q", title="Share of the examples", axis=alt.Axis(format="%")),
            alt.Y("value:Q", title=measure, scale=scale),
            tooltip=["example:Q", "text:N", alt.Tooltip("score:N", title=measure)],
        )
    )
    title = f"The median example's {measure} is {write(points['value'].median())}"
    caption = (
        "The examples are sorted by their score. If the curve ends steeply, a few examples differ "
        "much more than the rest."
    )
    yield Figure("examples", title, caption, styled(chart))


def _has_only_rounding_to_show(account: Account, measure: str) -> bool:
    """A difference in the outputs' own units has no natural range for its axis."""
    if measure != "rms_difference" or account.status == FAILED:
        return False
    concordances = account.results.loc[account.results["measure"] == "concordance", "value"]
    return all(is_rounding("concordance", score) for score in concordances)
