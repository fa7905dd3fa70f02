"""The chart of each pair's behaviour against its representational similarity."""

import altair as alt
import pandas as pd

from twinlens.lens.report.figures import described_marks, score_scale, score_text
from twinlens.lens.report.marks import INTERVAL
from twinlens.lens.report.matches import Cell
from twinlens.lens.report.style import ACCENT, Chart
from twinlens.lens.report.summary import SIGNIFICANT, p_value_text

_TEST = ["measure", "component_a", "split", "behaviour", "behaviour_split"]
# The page leaves columns with such names out of its CSV files.
_HEADING, _BEHAVIOUR_DECIMALS = "shown heading", "shown behaviour decimals"


def with_behaviour(
    similarity: pd.DataFrame, outputs: pd.DataFrame, links: pd.DataFrame
) -> pd.DataFrame:
    """Each score of like-named layers, beside each score of the same pair's outputs, and with the
    `correlation` of the two over all pairs, its `correlation_p_adjusted`, what it `held_fixed`,
    and a `verdict`."""
    kept = {name: f"behaviour_{name}" for name in ("split", "value", "low", "high")}
    kept |= {"measure": "behaviour", "model_a": "model_a", "model_b": "model_b"}
    kept["decimals"] = _BEHAVIOUR_DECIMALS
    similarity = similarity[similarity["component_a"] == similarity["component_b"]]
    points = similarity.merge(outputs[list(kept)].rename(columns=kept), on=["model_a", "model_b"])
    points = points.merge(_tests(links), on=_TEST, how="left")
    return points.fillna({"verdict": "Not tested", "held_fixed": ""})


def _tests(links: pd.DataFrame) -> pd.DataFrame:
    """The Mantel tests that could be made, with the columns that `with_behaviour` adds."""
    links = links.dropna(subset="correlation")
    links = links.rename(columns={"component": "component_a"})
    tries = links.groupby(["split", "behaviour", "behaviour_split"])["measure"].transform("size")
    verdicts = list(map(_verdict, links.to_dict("records"), tries))
    tests = links[_TEST].astype(str)
    return tests.assign(
        correlation=links["correlation"].astype(float),
        correlation_p_adjusted=links["p_adjusted"].astype(float),
        held_fixed=links["held_fixed"].fillna("").astype(str),
        verdict=pd.Series(verdicts, index=links.index, dtype=str),
    )


def _verdict(test: Cell, tries: int) -> str:
    if test["p_adjusted"] < SIGNIFICANT:
        if test["correlation"] > 0:
            return "Similarity predicts behaviour"
        return "Similar pairs behave less alike"
    if tries * test["p_least"] >= SIGNIFICANT:
        return "Too few subjects to rule out chance"
    return "The correlation could be chance"


def in_panels(points: pd.DataFrame, panels: pd.Series) -> pd.DataFrame:
    """Points from `with_behaviour`, each under its panel's name, correlation and verdict."""
    headings = []
    tests = points[["correlation", "correlation_p_adjusted", "held_fixed", "verdict"]].to_numpy()
    for panel, (correlation, p_adjusted, held_fixed, verdict) in zip(panels, tests, strict=True):
        lines = [panel] if panel else []
        if pd.notna(correlation):
            lines.append(f"ρ = {correlation:z.2f}, adjusted {p_value_text(p_adjusted)}")
        if held_fixed:
            lines.append(f"with {held_fixed} held fixed")
        headings.append("\n".join([*lines, verdict]))
    numbers = pd.factorize(panels)[0]
    return points.assign(panel_number=numbers, **{_HEADING: headings})


def behaviour_chart(similarity: str, behaviour: str) -> Chart:
    """For points from `in_panels`. The arguments are the titles of the two axes."""

    def on(split: str) -> str:
        return f"(datum.{split} ? ' on ' + datum.{split} : '')"

    def with_interval(prefix: str, decimals: str) -> str:
        value, low, high = (score_text(prefix + end, decimals) for end in ("value", "low", "high"))
        interval = f"' ({INTERVAL} ' + {low} + ' to ' + {high} + ')'"
        return f"{value} + (isValid(datum.{prefix}low) ? {interval} : '')"

    lines = {
        "Similarity": f"datum.measure + {on('split')} + ': ' + {with_interval('', 'decimals')}",
        "Behaviour": f"datum.behaviour + {on('behaviour_split')} + ': ' + "
        + with_interval("behaviour_", _BEHAVIOUR_DECIMALS),
        "Note": "datum.note",
    }
    chart = described_marks(lines, width=270, height=220).encode(
        alt.X("value:Q", title=similarity, scale=score_scale()).axis(tickCount=4),
        alt.Y("behaviour_value:Q", title=behaviour, scale=score_scale()),
    )
    panels = alt.Facet(
        f"{_HEADING}:N",
        sort=alt.EncodingSortField("panel_number", "min"),
        header=alt.Header(labelExpr="split(datum.label, '\\n')", labelFontSize=12),
    )
    dots = chart.mark_circle(size=55, color=ACCENT, opacity=0.75)
    return dots.facet(panels, columns=3).resolve_axis(x="independent")
