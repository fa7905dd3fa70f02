"""What a comparison's menus choose among: each chart once, and its rows in a pack for each view."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.report import figures, parting_chart
from twinlens.lens.report.digits import percent
from twinlens.lens.report.matches import PAIR, listed, matched
from twinlens.lens.report.style import Chart, drawable, label_of, styled
from twinlens.lens.report.summary import likeness, subjects_of
from twinlens.lens.report.terms import meaning

Part = dict[str, Any]
"""A figure or a table, as `web/explorer.js` reads it."""

_OF_A_PAIR, _OF_A_LAYER = ["measure", "pair", "model_a"], ["measure", "component_a"]
_UNPACKED = {"likeness", "crossed", "match", "on_curve", "best_for", "pair"}
_TEXTS = {
    "profile": (
        "Layer by layer",
        "Each dot is one layer's score, with its 95% interval. A dashed line, if there is one in "
        "view, is what unrelated layers would get.",
    ),
    "layers": (
        "Every layer against every layer",
        "Yellow is most alike, and the colours mean the same for every pair and set of inputs.",
    ),
    "series": ("Along the series", "Each line is one layer, against the layer of the same name."),
    "subjects": (
        "Every subject against every subject",
        "Each cell is a pair at the chosen layer, with yellow most alike: click one for its curve.",
    ),
    "link": (
        "Does likeness inside predict behaviour?",
        "Each point is a pair of subjects, at the chosen layer. If it does, they lie on a slope.",
    ),
    "parting": (parting_chart.TITLE, parting_chart.CAPTION.format(where="")),
    "disagreements": (
        "Where they disagree most",
        "The inputs on which each most prefers its own answers to the other's, with the answers "
        "where that gap, in log-odds, is widest.",
    ),
    "matches": (
        "Each layer's best match",
        "The best of many scores is flattered by luck. If that was tested, the adjusted p says how "
        "often luck would do as well, and the calibrated score is 0 for what luck could give and 1 "
        "for the best possible.",
    ),
    "outputs": ("Do these two behave alike?", "Their outputs, by every measure of behaviour."),
    "links": (
        "Which layers predict behaviour?",
        "ρ is the rank correlation over the pairs, between likeness inside and in behaviour. The "
        "adjusted p allows for all the layers and measures tried.",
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
    parts = [*_of_all_pairs(cells, named), *_of_one_pair(cells, named)]
    if len(rows := paired(parting_chart.parting_rows(tables["parting"]))):
        chart = styled(parting_chart.parting_chart(rows)).to_dict(validate=False)
        parts.append(_part("parting", ["pair"], rows, charts={"": chart}))
    matches = matched(cells[cells["crossed"]]).dropna(subset="value")
    outputs = cells[cells["component_a"] == LOGITS]
    worst, links = paired(drawable(tables["disagreements"])), drawable(tables["link"])
    parts += [
        _table("disagreements", ["pair"], worst, _disagreements(worst)),
        _table("matches", _OF_A_PAIR, matches, listed(matches)),
        _table("outputs", ["pair"], outputs, listed(outputs)),
        _table("links", ["measure"], links, _links(links)),
    ]
    return {
        "parts": [part for part in parts if part["views"]],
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
    cells = cells[cells["component_a"] == cells["component_b"]].query("model_a != model_b")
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

    outputs = cells[cells["component_a"] == LOGITS]
    outputs = outputs[outputs["measure"].isin(outputs["measure"].head(1))]
    if outputs["pair"].nunique() > 3:
        points = figures.with_behaviour(cells[cells["component_a"] != LOGITS], outputs)
        inside, outside = points["split"], points["behaviour_split"]
        panel = ("Inside on " + inside + ", behaviour on " + outside).where(inside != "", "")
        points = points.assign(panel=panel)[(inside == outside) | inside.isin(inside.head(1))]
        yield _figure(
            "link",
            _OF_A_LAYER,
            points,
            lambda own: figures.link(own, *own[["measure", "behaviour"]].iloc[0]),
        )


def _titled(points: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """With the summary's first sentence on each group, as the `title` of a view of it."""
    groups, numbers = defaultdict(list), points.groupby(keys, sort=False).ngroup()
    for number, point in zip(numbers, points.to_dict("records"), strict=True):
        groups[number].append(point)
    titles = {
        number: (f"On {own[0]['split']}: " if own[0]["split"] else "") + next(likeness(own))
        for number, own in groups.items()
    }
    return points.assign(title=[titles[number].removesuffix(".") for number in numbers])


def _disagreements(rows: pd.DataFrame) -> pd.DataFrame:
    text = rows.astype(object).fillna("").map(str)
    return pd.DataFrame(
        {
            "Inputs": text["split"],
            "Example": text["example"],
            "Input": text["input"].where(text["context"] == "", ""),
            "After reading": text["context"],
            "One answers": text["model_a"] + ": “" + text["prediction_a"] + "”",
            "The other answers": text["model_b"] + ": “" + text["prediction_b"] + "”",
            "Position": text["position"] if rows["position"].any() else "",
            "Answers that differ": rows["differing"].map(percent),
            "Gap": rows["gap"].map("{:.3g}".format, na_action="ignore"),
        }
    )


def _links(rows: pd.DataFrame) -> pd.DataFrame:
    names = {"component": "Layer", "split": "Inputs", "behaviour": "Behaviour"}
    names |= {"behaviour_split": "On inputs", "correlation": "ρ", "low": "95% from", "high": "To"}
    names |= {"p_value": "p", "p_adjusted": "Adjusted p", "note": "Note"}
    table = rows[list(names)].rename(columns=names)
    return table.map(lambda cell: cell if type(cell) is str else f"{cell:.3g}", na_action="ignore")


def _figure(
    name: str, menus: list[str], rows: pd.DataFrame, chart: Callable[[pd.DataFrame], Chart]
) -> Part:
    by_measure = rows.groupby("measure", sort=False)
    charts = {measure: styled(chart(own)).to_dict(validate=False) for measure, own in by_measure}
    return _part(name, menus, rows, charts=charts)


def _table(name: str, menus: list[str], rows: pd.DataFrame, shown: pd.DataFrame) -> Part:
    """The page shows the columns of `shown`, and saves those of `rows`."""
    rows = pd.concat([rows, shown.add_prefix("shown ")], axis=1)
    return _part(name, menus, rows, headings=list(shown.columns))


def _part(name: str, menus: list[str], rows: pd.DataFrame, **more: Any) -> Part:
    """A view for each choice in `menus`, which are columns of `rows`."""
    columns = {str(key): cells.to_numpy() for key, cells in rows.items() if key not in _UNPACKED}
    groups = rows.groupby(menus, sort=False).indices.values()
    choices = rows[menus].to_numpy()
    views = [
        [list(choices[own[0]]), _packed({key: cells[own] for key, cells in columns.items()})]
        for own in sorted(groups, key=lambda own: own[0])
    ]
    title, caption = _TEXTS[name]
    return {"name": name, "title": title, "caption": caption, "menus": menus, "views": views} | more


def _packed(columns: Mapping[str, np.ndarray]) -> str:
    """As deflated JSON in base 64. A column with one value throughout gives it once."""
    plain = {}
    for name, cells in columns.items():
        known = np.isfinite(cells) if cells.dtype.kind == "f" else pd.notna(cells)
        values = np.where(known, cells, np.array(None)).tolist()
        plain[name] = values[:1] if len(set(values)) == 1 else values
    text = json.dumps({"length": len(cells), "columns": plain}, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()
