"""The report of several candidates."""

import re
from collections.abc import Iterator, Mapping, Sequence

import altair as alt
import numpy as np
import pandas as pd
import scipy

from twinlens.errors import counted, joined
from twinlens.lens.check import CANDIDATE
from twinlens.lens.check.ranking import NO_VERDICT
from twinlens.lens.declarations import is_distance
from twinlens.lens.report.check_axes import axis_range, is_rounding
from twinlens.lens.report.check_examples import without_empty_columns
from twinlens.lens.report.check_provenance import shared_provenance_lines
from twinlens.lens.report.check_ranking import RankingAccount
from twinlens.lens.report.check_verdict import FAILED, PASSED, UNSETTLED
from twinlens.lens.report.page import Listing, Page, PageLink
from twinlens.lens.report.style import (
    ACCENT,
    GREY,
    INK,
    Chart,
    Figure,
    data,
    drawable,
    label_of,
    styled,
)
from twinlens.lens.report.terms import glossary
from twinlens.support.numerals import in_full

_COLOURS = {PASSED: "#009e73", UNSETTLED: "#e69f00", FAILED: "#d55e00", NO_VERDICT: ACCENT}
_SHAPES = {PASSED: "circle", UNSETTLED: "diamond", FAILED: "cross", NO_VERDICT: "circle"}
_SIGNS = {PASSED: "✓ ", UNSETTLED: "? ", FAILED: "✕ ", NO_VERDICT: ""}
_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3, "bytes": 1}
_NEAR = 0.03
"""As a share of an axis."""
_LONGEST_LABEL = 200
"""In pixels."""


def ranking_page(
    account: RankingAccount,
    folders: Mapping[str, str],
    warnings: Sequence[str],
    readings: Mapping[str, str],
) -> Page:
    """`folders` says where each candidate's own page is."""
    names = list(account.ranking["candidate"])
    links = [PageLink(name, f"{folders[name]}/report.html") for name in names]
    signed = [_SIGNS[row["status"]] + row["status"] for row in account.rows]
    ranking = Listing(
        "The ranking",
        "The best comes first, and a name leads to that candidate's own page. A difference is the "
        f"candidate's {account.measure} minus that of the row below, paired by input. The 95% "
        "intervals are in brackets.",
        account.table().assign(Candidate=pd.Series(links, dtype=object), Verdict=signed),
    )
    models = [account.checks[x].model_name(CANDIDATE).removeprefix(f"{x}: ") for x in names]
    verdicts = pd.DataFrame(
        {
            "Candidate": links,
            "Model": models,
            "Verdict": [account.checks[name].verdict() for name in names],
        }
    )
    verdict_listing = Listing(
        "Each candidate's verdict",
        "Each is the verdict that the candidate would get if it were checked alone.",
        without_empty_columns(verdicts),
    )
    measures = {x: own for check in account.checks.values() for x, own in check.measures.items()}
    return Page(
        title=account.verdict(),
        subtitle=f"A check of {counted(len(names), 'candidate')} against one reference model.",
        verdict=account.status,
        provenance=shared_provenance_lines(account.checks),
        findings=account.findings(),
        warnings=list(warnings),
        readings=dict(readings),
        figures=list(ranking_figures(account)),
        leading=[ranking, verdict_listing],
        glossary=glossary(measures),
    )


def ranking_figures(account: RankingAccount) -> Iterator[Figure]:
    """The measure that they are ranked by, and then any other of the result's that is required."""
    required = account.requirements
    others = [name for name in required["measure"].unique() if name in account.scores]
    for number, measure in enumerate(dict.fromkeys([account.measure, *others])):
        if not any(measure in each.measures for each in account.checks.values()):
            continue  # no candidate could be scored
        limits = required["limit"][required["measure"] == measure].unique().tolist()
        name = re.sub(r"\W+", "_", measure, flags=re.ASCII) if number else "ranking"
        yield _figure(name, account, measure, limits)


def _points(account: RankingAccount, measure: str) -> pd.DataFrame:
    scored = {name: each for name, each in account.checks.items() if not each.unscored}
    cells = pd.concat(each.results.assign(candidate=name) for name, each in scored.items())
    cells = cells[(cells["measure"] == measure) & (cells["split"] == account.split)]
    candidates = account.ranking[["candidate", "size"]]
    candidates = candidates.assign(verdict=[row["status"] for row in account.rows])
    points = candidates.merge(cells[["candidate", "value", "low", "high"]], how="left")
    written = [
        account.writer.with_interval({**row, "measure": measure}) if pd.notna(row["value"]) else ""
        for row in points.to_dict("records")
    ]
    return points.assign(score=written)


def _figure(name: str, account: RankingAccount, measure: str, limits: list[float]) -> Figure:
    every = _points(account, measure)
    points = every[np.isfinite(every["value"].astype(float))]
    by_size = bool(len(points) and points["size"].notna().all())
    declared = next(x.measures for x in account.checks.values() if measure in x.measures)
    distance = is_distance(declared, measure)

    ends = np.array([*points[["value", "low", "high"]].to_numpy(float).ravel(), *limits])
    ends = ends[np.isfinite(ends)]
    any_rounding = any(is_rounding(measure, score) for score in points["value"])
    wide = len(ends) > 0 and 0 < 20 * ends.min() < ends.max()
    logarithmic = distance and wide and not any_rounding
    scale = alt.Scale(type="log" if logarithmic else "linear", zero=False, nice=False, padding=24)
    if any_rounding:
        ends = np.array(axis_range(measure, ends, close_up=account.status != PASSED))
        scale["domain"] = ends.tolist()
    axis = alt.Axis(format=".12~g", tickCount=5)
    y = alt.Y("value:Q", title=measure, scale=scale, axis=axis)
    if by_size:
        heights = np.log if logarithmic else np.asarray
        span = float(np.ptp(heights(ends)))
        points = points.assign(label=_labels(points, heights(points["value"].to_numpy()), span))
    chart = _marks(points, y, by_size=by_size)
    if limits:
        lines = pd.DataFrame({"value": limits, "label": [f"limit {in_full(x)}" for x in limits]})
        base = alt.Chart(data(lines)).encode(y)
        rule = base.mark_rule(color=INK, strokeDash=[6, 4])
        label = base.mark_text(color=INK, align="right", x="width", dy=-8, fontSize=12)
        chart = alt.layer(rule, label.encode(text="label:N"), chart)

    caption = f"{'Lower' if distance else 'Higher'} is closer to the reference"
    caption += ", and a bar is a 95% interval." if points["low"].notna().any() else "."
    if limits:
        caption += " To pass, the whole of a candidate's interval must be within the dashed limit."
    if len(points) and not by_size:
        caption += " Some sizes are not known, so the candidates are in the order of the ranking."
    if absent := list(every["candidate"].drop(points.index)):
        caption += f" There is no score to draw for {joined(absent)}."
    title = f"Each candidate's {measure}{' against its size' if by_size else ''}"
    title += f", on {account.split}" if account.split else ""
    return Figure(name, title, caption, styled(chart.properties(width=620, height=340)))


def _labels(points: pd.DataFrame, heights: np.ndarray, span: float) -> list[str]:
    """Points that lie on top of each other share one label, which the first of them has."""
    sizes, names = points["size"].to_numpy(), points["candidate"].to_numpy()
    near = np.abs(sizes[:, None] - sizes) <= _NEAR * np.ptp(sizes)
    near &= np.abs(heights[:, None] - heights) <= _NEAR * span
    _, clusters = scipy.sparse.csgraph.connected_components(near)
    firsts = (clusters[:, None] == clusters).argmax(axis=1)
    return [", ".join(names[firsts == number]) for number in range(len(names))]


def _marks(points: pd.DataFrame, y: alt.Y, *, by_size: bool) -> Chart:
    if by_size:
        unit = next(name for name, size in _UNITS.items() if points["size"].max() >= size)
        points = points.assign(place=points["size"] / _UNITS[unit])
        x = alt.X("place:Q", title=f"Size, in {unit}", scale=alt.Scale(zero=False, padding=60))
        x = x.axis(tickCount=6)
    else:
        in_order = alt.Scale(domain=list(map(label_of, points["candidate"])))
        x = alt.X("candidate:N", title=None, scale=in_order, axis=alt.Axis(labelAngle=-30))
    verdicts = [each for each in _COLOURS if each in set(points["verdict"])]
    legend = None if verdicts == [NO_VERDICT] else alt.Legend(title=None, orient="top")

    def scale(marks: Mapping[str, str]) -> alt.Scale:
        return alt.Scale(domain=verdicts, range=[marks[each] for each in verdicts])

    base = alt.Chart(data(drawable(points))).encode(x)
    bars = base.mark_rule(color=GREY, strokeWidth=2).encode(alt.Y("low:Q"), alt.Y2("high:Q"))
    dots = base.mark_point(size=130, filled=True, opacity=1).encode(
        y,
        alt.Color("verdict:N", scale=scale(_COLOURS), legend=legend),
        alt.Shape("verdict:N", scale=scale(_SHAPES), legend=legend),
        tooltip=[
            "candidate:N",
            "verdict:N",
            alt.Tooltip("size:Q", title="bytes", format=","),
            "score:N",
        ],
    )
    names = base.mark_text(color=INK, align="left", dx=10, fontSize=12, limit=_LONGEST_LABEL)
    return alt.layer(bars, dots, *[names.encode(y, text="label:N")] * by_size)
