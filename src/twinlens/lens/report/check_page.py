"""A check's report."""

from collections.abc import Iterator, Mapping, Sequence

import altair as alt
import pandas as pd

from twinlens.lens.attribution.table import BLOCK
from twinlens.lens.check.examples import FINITE
from twinlens.lens.report import figures
from twinlens.lens.report.check_summary import Account
from twinlens.lens.report.page import Listing, Page
from twinlens.lens.report.style import INK, MISSING, Figure, data, drawable, label_of, styled
from twinlens.lens.report.terms import glossary

_CAPTIONS = {
    "relative_error": "How far each of the candidate's layers lies from the reference's, as a "
    "share of its size: 0 is the same, and a jump shows where damage begins.",
    "cosine": "1 means that a layer's vectors point the same way in both models.",
}


def check_page(account: Account, warnings: Sequence[str], readings: Mapping[str, str]) -> Page:
    leading = []
    if not account.unscored:
        caption = "The candidate, against the reference."
        leading.append(Listing("How far behaviour moved", caption, account.moved()))
    if len(worst := account.worst()):
        leading.append(
            Listing(
                "The worst examples", "The saved folder's tables/examples.csv has them all.", worst
            )
        )
    if len(rows := account.tables["requirements"]):
        shown = rows.drop(columns=["measure", "limit"]).rename(columns=str.capitalize)
        caption = "Each is judged at its bound, which is the worse end of its interval."
        leading.insert(0, Listing("Requirements", caption, shown.loc[:, (shown != "").any()]))
    if len(rows := account.parity.table):
        caption = "What ships with the candidate, and how it runs, against the reference."
        parity = Listing("Parity", caption, rows.rename(columns=str.capitalize))
        leading.insert(0 if account.parity.failure() else min(2, len(leading)), parity)
    return Page(
        title=account.verdict(),
        subtitle=account.checked(),
        findings=list(account.findings()),
        warnings=list(warnings),
        readings=dict(readings),
        figures=[]
        if account.unscored
        else [*_shares(account), *_curves(account), *_spread(account)],
        leading=leading,
        glossary=glossary(account.measures),
    )


def _shares(account: Account) -> Iterator[Figure]:
    """Blocks × kinds of matrix, under a row for the whole blocks."""
    table, blocks = account.cause.table, account.cause.blocks
    if table.empty:
        return
    whole = "the whole block"
    block_of = dict(zip(blocks["component"], blocks["module"], strict=True))
    block_of["hidden.0"] = "the embeddings"
    cells = table.assign(
        block=table["component"].map(block_of), kind=table["kind"].replace(BLOCK, whole)
    )
    for name in ("block", "kind", "module"):
        cells[name] = cells[name].map(label_of)
    kinds, order = list(cells["kind"].unique()), list(cells["block"].unique())
    most = float(cells["share"].abs().max())
    colours = [MISSING, "#c2410c"]
    scale = alt.Scale(type="sqrt", domain=[0, most], range=colours, interpolate="rgb", clamp=True)
    shares = [alt.Tooltip(f"{x}:Q", format=".1%") for x in ("share", "low", "high", "confirmed")]
    step = max(12, min(60, 640 // len(order)))
    chart = (
        alt.Chart(data(cells), width=alt.Step(step), height=alt.Step(26))
        .mark_rect()
        .encode(
            alt.X("block:N", title="Block").scale(domain=order).axis(labelAngle=-60),
            alt.Y("kind:N", title=None).scale(domain=kinds),
            alt.Color("share:Q", title="Share", scale=scale, legend=alt.Legend(format=".0%")),
            tooltip=["module:N", *shares],
        )
    )
    caption = (
        "Each cell is the estimated share of the divergence that one block, or one of its weight "
        "matrices, causes. The saved folder's tables/attribution.csv has the intervals."
    )
    yield Figure("attribution", "Where the divergence comes from", caption, styled(chart))


def _curves(account: Account) -> Iterator[Figure]:
    cells, culprit = figures.prepared(account.cells, account.measures), account.cause.blame.culprit
    for measure, caption in _CAPTIONS.items():
        if (points := cells[cells["measure"] == measure].dropna(subset="value")).empty:
            continue
        chart, title = figures.curve(points), "The cosine through the layers"
        if measure == "relative_error":
            worst = points["component_a"].iloc[points["value"].argmax()]
            title = (
                f"The damage begins at {culprit}"
                if culprit
                else f"The error is greatest at {worst}"
            )
            title = title if culprit or points["value"].any() else "Every layer is the same"
            points = points.assign(blamed=points["component_a"] == label_of(culprit or ""))
            ring = chart.layer[-1].mark_point(size=320, color=INK, strokeWidth=2)
            chart += ring.encode(color=alt.value(INK)).transform_filter(alt.datum.blamed)
        yield Figure(measure, title, caption, figures.filled(chart, points))


def _spread(account: Account) -> Iterator[Figure]:
    """A curve of the examples, from the least score to the greatest."""
    examples = account.tables["examples"]
    for measure in examples.columns.difference(["example", "text", "split", FINITE], sort=False)[
        :1
    ]:
        ordered = examples.dropna(subset=measure).sort_values(measure)
        points = pd.DataFrame({"value": ordered[measure], "example": ordered["example"]})
        points = points.assign(
            text=ordered["text"].str[:80], share=points["value"].rank(method="first", pct=True)
        )
        some = pd.concat([points[: -1 : 1 + len(points) // 300], points[-1:]])
        chart = (
            alt.Chart(data(drawable(some)), width=620, height=260)
            .mark_line(point=True)
            .encode(
                alt.X("share:Q", title="Share of the examples", axis=alt.Axis(format="%")),
                alt.Y("value:Q", title=measure, scale=alt.Scale(zero=False)),
                tooltip=["example:Q", "text:N", alt.Tooltip("value:Q", format=".4g")],
            )
        )
        title = f"Half of the examples have a {measure} below {points['value'].median():.3g}"
        caption = "The examples in order of their score. A steep end means that a few stand apart."
        yield Figure("examples", title, caption, styled(chart))
