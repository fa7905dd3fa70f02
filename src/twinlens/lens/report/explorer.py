"""The data behind a comparison's menus, in small packs that the page opens only when chosen."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.measures.registry import kind_of
from twinlens.lens.report import figures, style
from twinlens.lens.report.marks import TICK
from twinlens.lens.report.terms import meaning
from twinlens.lens.roles.parting import READOUT
from twinlens.lens.subjects import LOGITS

_DECIMALS = 4
_SCORES = ["value", "low", "high", "floor"]
_LINKS = [
    *("split", "component", "measure", "behaviour_split", "behaviour", "models"),
    *("correlation", "low", "high", "p_value", "p_adjusted", "note"),
]


def explorer(
    scores: pd.DataFrame, tables: Mapping[str, pd.DataFrame], measures: Declarations
) -> dict[str, Any]:
    """What `web/explorer.js` reads. The measures of `scores` are labelled with their options."""
    scores = style.drawable(scores.drop(columns=["step_a", "step_b", "options"]))
    pairs = _pairs(scores)
    by_measure = dict(list(scores.groupby("measure", sort=False)))
    outputs = _by_pair(scores[scores["component_a"] == LOGITS], pairs)
    parting = _by_pair(style.drawable(tables["parting"].dropna(subset="share")), pairs)
    disagreements = _by_pair(style.drawable(tables["disagreements"]), pairs)
    links = style.drawable(tables["link"][_LINKS])
    sets = list(scores["split"].unique())
    return {
        "subjects": list(pd.unique(scores[["model_a", "model_b"]].to_numpy().ravel())),
        "pairs": pairs,
        "sets": sets,
        "measures": [
            _measure(name, measures, by_measure[label], pairs, links)
            for name in measures
            if (label := style.label_of(name)) in by_measure
        ],
        "outputs": outputs,
        "parting": parting,
        "disagreements": disagreements,
        "readout": READOUT,
        "look": {
            "config": style.styled(alt.Chart().mark_point()).config.to_dict(),
            "categories": style.CATEGORIES,
            "ink": style.INK,
            "grey": style.GREY,
            "missing": style.MISSING,
            "tick": TICK,
        },
    }


def _measure(
    name: str,
    measures: Declarations,
    cells: pd.DataFrame,
    pairs: list[tuple[str, str]],
    links: pd.DataFrame,
) -> dict[str, Any]:
    matching = cells[cells["component_a"] == cells["component_b"]]
    matching = matching[matching["model_a"] != matching["model_b"]]
    layers = matching.groupby("component_a", sort=False)
    distance, along = is_distance(measures, name), figures.series(matching)
    numbers = cells[_SCORES].to_numpy(float)
    numbers = numbers[np.isfinite(numbers)]
    return {
        "name": style.label_of(name),
        "meaning": style.label_of(meaning(measures[name])),
        "distance": distance,
        "symmetric": measures[name]["symmetric"],
        "behavioural": kind_of(measures, name).behavioural,
        "colours": figures.colour_domain(cells, distance=distance),
        "axis": [numbers.min(), numbers.max()] if len(numbers) else [0, 1],
        "pairs": _by_pair(cells, pairs),
        "layers": [{"name": layer, "pack": packed(own)} for layer, own in layers],
        "series": along and {"places": list(along[0].items()), "title": along[1]},
        "links": packed(links[links["measure"] == style.label_of(name)]),
    }


def _pairs(scores: pd.DataFrame) -> list[tuple[str, str]]:
    """Each pair once, in the order that it was first scored."""
    first_seen: dict[frozenset[str], tuple[str, str]] = {}
    for a, b in scores[["model_a", "model_b"]].drop_duplicates().to_numpy():
        first_seen.setdefault(frozenset((a, b)), (a, b))
    return list(first_seen.values())


def _by_pair(table: pd.DataFrame, pairs: list[tuple[str, str]]) -> list[str | None]:
    """A pack for each pair, with its rows in both directions, or None if it has no rows."""
    places = table.groupby(["model_a", "model_b"], sort=False).indices
    packs: list[str | None] = []
    for a, b in pairs:
        found = [places[key] for key in dict.fromkeys([(a, b), (b, a)]) if key in places]
        packs.append(packed(table.iloc[np.concatenate(found)]) if found else None)
    return packs


def packed(table: pd.DataFrame) -> str:
    """The table by columns, as deflated JSON in base 64. `web/packs.js` undoes this.

    Scores become whole numbers of a small unit, and an interval's ends become their distances from
    the value, because short numbers take less room.
    """
    columns = {str(name): cells.to_numpy() for name, cells in table.items()}
    decimals = None
    if "value" in columns:
        decimals = _decimals(columns["value"].astype(float))
        for name in _SCORES:
            columns[name] = np.round(columns[name].astype(float) * 10.0**decimals)
        for name in ("low", "high"):
            columns[name] = columns[name] - columns["value"]
    listed = {name: _listed(cells) for name, cells in columns.items()}
    text = json.dumps(
        {"length": len(table), "decimals": decimals, "columns": listed}, separators=(",", ":")
    )
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _decimals(values: np.ndarray) -> int:
    """Enough for three digits of a typical score, in whatever units it has."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not len(sizes):
        return _DECIMALS
    return min(max(_DECIMALS, 2 - math.floor(math.log10(np.median(sizes)))), 20)


def _listed(cells: np.ndarray) -> list[Any]:
    """With None for what JSON cannot hold. A column with one value throughout gives it once."""
    if cells.dtype.kind == "f":
        known = np.isfinite(cells)
        numbers = np.where(known, cells, 0)
        if (numbers == np.round(numbers)).all() and (np.abs(numbers) < 2**53).all():
            numbers = numbers.astype(np.int64)
        cells = np.where(known, numbers.astype(object), None)  # type: ignore[call-overload]
    elif cells.dtype.kind == "O":
        cells = np.where(pd.isna(cells), None, cells)  # type: ignore[call-overload]
    values: list[Any] = cells.tolist()
    return values[:1] if len(set(values)) == 1 else values
