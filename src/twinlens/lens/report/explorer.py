"""What a comparison's menus choose among: each chart once, and the rows of each of its views."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.report import figures, packs, parting_chart
from twinlens.lens.report.behaviour_chart import behaviour_chart, in_panels, with_behaviour
from twinlens.lens.report.digits import percent
from twinlens.lens.report.matches import PAIR, listed, matched
from twinlens.lens.report.style import Chart, drawable, label_of, styled
from twinlens.lens.report.summary import similarity_sentences, subjects_of
from twinlens.lens.report.terms import meaning
from twinlens.support.terminal import printable


@dataclass(frozen=True)
class Part:
    """A figure or a table, which has a view for each choice in its menus."""

    name: str
    menus: list[str]
    """The columns of `rows` that the menus choose by."""
    rows: pd.DataFrame
    layout: dict[str, Any]
    """A figure's `charts`, one for each measure, or a table's `headings`."""


_OF_A_PAIR, _OF_A_LAYER = ["measure", "pair", "model_a"], ["measure", "component_a"]
_UNPACKED = ["similarity", "crossed", "match", "on_curve", "best_for", "pair"]
_TEXTS = {
    "profile": (
        "Similarity, layer by layer",
        "Each dot is one layer's score, with its 95% interval. A dashed line, if one is in view, "
        "is the shuffled baseline, which is the score that unrelated layers would get.",
    ),
    "layers": (
        "Every layer against every layer",
        "Yellow is most similar. The colours span only the scores in view, so read the scale "
        "before you compare two views.",
    ),
    "series": (
        "Similarity along the series",
        "Each line is one layer, compared with the other subject's layer of the same name.",
    ),
    "subjects": (
        "Every subject against every subject",
        "Each cell is one pair at the chosen layer: click it to see that pair layer by layer. "
        "Yellow is most similar, and the colours span only the scores in view.",
    ),
    "link": (
        "Does representational similarity predict behaviour?",
        "Each point is a pair of subjects at the chosen layer. Each panel gives the correlation "
        "with behaviour (ρ, from a Mantel test), which is positive if more similar pairs behave "
        "more alike. The adjusted p allows for all the layers and measures that were tried.",
    ),
    "parting": (parting_chart.TITLE, parting_chart.CAPTION.format(where="")),
    "disagreements": (
        "Where they disagree most",
        "These are the inputs on which each model most strongly prefers its own predictions to the "
        "other's. The gap is that preference in log-odds, and the predictions shown are those "
        "where it is widest. A token that holds only part of a character is shown as bytes, such "
        "as \\xe4.",
    ),
    "matches": (
        "Each layer's best match",
        "The best of many scores tends to be high by chance. With --permutations, this table also "
        "has an adjusted p, which says how often chance would do as well, and a calibrated score, "
        "which is 0 for what chance could give and 1 for the best possible score.",
    ),
    "outputs": (
        "Do these two behave alike?",
        "Each row compares the two subjects' outputs by one measure of behaviour.",
    ),
    "links": (
        "Which layers predict behaviour?",
        "ρ is the rank correlation between similarity and behaviour over all pairs of subjects (a "
        "Mantel test). The adjusted p allows for all the layers and measures that were tried.",
    ),
}


def explorer(
    cells: pd.DataFrame, tables: Mapping[str, pd.DataFrame], measures: Declarations
) -> dict[str, Any]:
    """`cells` are prepared scores. The page opens on the first part."""
    place = {name: number for number, name in enumerate(subjects_of(cells))}

    def paired(table: pd.DataFrame) -> pd.DataFrame:
        a, b = table["model_a"].astype(str), table["model_b"].astype(str)
        label = (a + " and " + b).where(a.map(place) < b.map(place), b + " and " + a)
        return table.assign(pair=label.where(a != b, a + " with itself"))

    cells, named = paired(cells), {label_of(name): measures[name] for name in measures}
    cells = cells.sort_values("component_a", key=lambda names: names == LOGITS, kind="stable")
    links = drawable(tables["link"])
    # The chosen pair's charts come straight after the heat map in which a pair is chosen.
    parts = [
        *_of_all_pairs(cells, named),
        *_of_one_pair(cells, named),
        *_against_behaviour(cells, links),
    ]
    if len(rows := paired(parting_chart.parting_rows(tables["parting"]))):
        chart = styled(parting_chart.parting_chart(rows)).to_dict(validate=False)
        parts.append(Part("parting", ["pair"], rows, {"charts": {"": chart}}))
    matches = matched(cells[cells["crossed"]]).dropna(subset="value")
    outputs = cells[cells["component_a"] == LOGITS]
    worst = paired(drawable(tables["disagreements"]))
    shown_worst = _disagreements(worst, tables["disagreements"]["input"])
    parts += [
        _table("disagreements", ["pair"], worst, shown_worst, folded=["Input"]),
        _table("matches", _OF_A_PAIR, matches, listed(matches)),
        _table("outputs", ["pair"], outputs, listed(outputs)),
        _table("links", ["measure"], links, _links(links)),
    ]
    exact = sum(len(part.rows) for part in parts) <= packs.MOST_EXACT_ROWS
    return {
        "parts": [_for_the_page(part, exact) for part in parts if len(part.rows)],
        "sets": list(cells["split"].unique()),
        "meanings": [[name, label_of(meaning(named[name]))] for name in cells["measure"].unique()],
    }


def _of_one_pair(cells: pd.DataFrame, measures: Declarations) -> Iterator[Part]:
    def layers(own: pd.DataFrame) -> Chart:
        scale = figures.colour_scale(own, distance=is_distance(measures, own["measure"].iloc[0]))
        # The page puts the subjects' names in place of these titles.
        chart = figures.heat_map(own, "component", ("{model_a}", "{model_b}"), scale)
        return figures.side_by_side(chart, own)

    yield _figure("profile", _OF_A_PAIR, _titled(cells[cells["on_curve"]], PAIR), figures.curve)
    yield _figure("layers", _OF_A_PAIR, cells[cells["crossed"]], layers)


def _of_all_pairs(cells: pd.DataFrame, measures: Declarations) -> Iterator[Part]:
    cells = _like_named(cells)
    if cells["pair"].nunique() < 2:
        return
    along = {name: figures.series(own) for name, own in cells.groupby("measure", sort=False)}
    if found := {name: each for name, each in along.items() if each}:
        rows = _titled(pd.concat(rows for _, rows in found.values()), ["measure", "split"])
        yield _figure(
            "series",
            ["measure"],
            rows,
            lambda own: figures.side_by_side(found[own["measure"].iloc[0]][0], own),
        )

    def subjects(own: pd.DataFrame) -> Chart:
        scale = figures.colour_scale(own, distance=is_distance(measures, own["measure"].iloc[0]))
        return figures.side_by_side(figures.heat_map(own, "model", ("", ""), scale), own)

    rows = _titled(cells, [*_OF_A_LAYER, "split"])
    symmetric = rows[rows["measure"].map(lambda name: measures[name]["symmetric"])]
    mirrored = symmetric.rename(columns={"model_a": "model_b", "model_b": "model_a"})
    yield _figure("subjects", _OF_A_LAYER, pd.concat([rows, mirrored]), subjects)


def _like_named(cells: pd.DataFrame) -> pd.DataFrame:
    """The scores between two different subjects' layers of the same name."""
    return cells[cells["component_a"] == cells["component_b"]].query("model_a != model_b")


def _against_behaviour(cells: pd.DataFrame, links: pd.DataFrame) -> Iterator[Part]:
    cells = _like_named(cells)
    outputs = cells[cells["component_a"] == LOGITS]
    outputs = outputs[outputs["measure"].isin(outputs["measure"].head(1))]
    if outputs["pair"].nunique() <= 3:
        return
    points = with_behaviour(cells[cells["component_a"] != LOGITS], outputs, links)
    on_one_set = points["split"] == points["behaviour_split"]
    from_the_first_set = points["split"].isin(points["split"].head(1))
    points = points[on_one_set | from_the_first_set]
    if points.empty:
        return
    panels = "Similarity on " + points["split"] + ",\nbehaviour on " + points["behaviour_split"]
    points = in_panels(points, panels.where(points["split"] != "", ""))
    yield _figure(
        "link",
        _OF_A_LAYER,
        points,
        lambda own: behaviour_chart(*own[["measure", "behaviour"]].iloc[0]),
    )


def _titled(points: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """With the summary's first sentence on each group, as the `title` of a view of it."""
    groups, numbers = defaultdict(list), points.groupby(keys, sort=False).ngroup()
    for number, point in zip(numbers, points.to_dict("records"), strict=True):
        groups[number].append(point)
    titles = {}
    for number, group in groups.items():
        where = f"On {group[0]['split']}: " if group[0]["split"] else ""
        titles[number] = where + next(similarity_sentences(group)).removesuffix(".")
    return points.assign(title=[titles[number] for number in numbers])


def _disagreements(rows: pd.DataFrame, inputs: pd.Series) -> pd.DataFrame:
    """`inputs` are the examples' whole texts, with their line breaks."""
    text = rows.astype(object).fillna("").map(str)
    return pd.DataFrame(
        {
            "Inputs": text["split"],
            "Example": text["example"],
            "Input": inputs.astype(object).fillna("").map(str).map(printable),
            "After reading": text["context"],
            "One predicts": text["model_a"] + ": “" + text["prediction_a"] + "”",
            "The other predicts": text["model_b"] + ": “" + text["prediction_b"] + "”",
            "Position": text["position"] if rows["position"].any() else "",
            "Predictions that differ": rows["differing"].map(percent),
            "Gap": rows["gap"].map("{:.3g}".format, na_action="ignore"),
        }
    )


def _links(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"component": "Layer", "split": "Similarity on", "behaviour": "Behaviour"}
    names |= {"behaviour_split": "Behaviour on", "correlation": "ρ"}
    names |= {"low": "95% interval from", "high": "To"}
    names |= {"p_value": "p", "p_adjusted": "Adjusted p", "note": "Note"}
    table = rows[list(names)].rename(columns=names)
    return table.map(lambda cell: cell if type(cell) is str else f"{cell:.3g}", na_action="ignore")


def _figure(
    name: str, menus: list[str], rows: pd.DataFrame, chart: Callable[[pd.DataFrame], Chart]
) -> Part:
    by_measure = rows.groupby("measure", sort=False)
    charts = {measure: styled(chart(own)).to_dict(validate=False) for measure, own in by_measure}
    return Part(name, menus, rows, {"charts": charts})


def _table(
    name: str, menus: list[str], rows: pd.DataFrame, shown: pd.DataFrame, folded: Sequence[str] = ()
) -> Part:
    """The page shows the columns of `shown`, and saves those of `rows`. In the columns that are
    `folded`, a long text shows only its start until it is opened."""
    rows = pd.concat([rows, shown.add_prefix("shown ")], axis=1)
    return Part(name, menus, rows, {"headings": list(shown.columns), "folded": list(folded)})


def _for_the_page(part: Part, exact: bool) -> dict[str, Any]:
    """The part as `web/explorer.js` reads it. A view is its choices, and its place in the packs."""
    groups = part.rows.groupby(part.menus, sort=False).indices.values()
    views = sorted(map(np.asarray, groups), key=lambda positions: positions[0])
    choices = part.rows[part.menus].to_numpy()
    rows = part.rows.drop(columns=_UNPACKED, errors="ignore")
    packed, places = packs.packed(rows, views, exact=exact)
    title, caption = _TEXTS[part.name]
    return {
        "name": part.name,
        "title": title,
        "caption": caption,
        "menus": part.menus,
        "views": [
            [list(choices[view[0]]), *place] for view, place in zip(views, places, strict=True)
        ],
        "packs": packed,
        "rounded": not exact and "decimals" in rows,
        **part.layout,
    }
