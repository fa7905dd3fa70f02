"""What a study found, in sentences computed from its tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import joined
from twinlens.lab import paper
from twinlens.lab.analysis.effects import ACCURACY
from twinlens.lab.analysis.study_tables import LEARNED, StudyTables
from twinlens.lab.charts import name_of
from twinlens.lab.models.blueprint import SEES_FUTURE
from twinlens.lab.study.conditions import short_name
from twinlens.lens.report.summary import SIGNIFICANT, adjusted, in_numbers
from twinlens.lens.roles.parting import blame
from twinlens.lens.stats.mantel import FEWEST_MODELS
from twinlens.lens.subjects import LOGITS

FLAT = 0.02
"""Means that lie within this of each other are called level."""


def findings(study: StudyTables) -> list[str]:
    parts = [
        _answer,
        _effects,
        _learning,
        _between_seeds,
        _links,
        _leader,
        _parting,
        _sees_future,
        _claims,
    ]
    return [sentence for part in parts for sentence in part(study)]


def _shifted(study: StudyTables) -> str:
    return study.outline.phrase(study.outline.shifted)


def _effects(study: StudyTables) -> Iterator[str]:
    if (table := study["effects"]).empty:
        return
    table = table[table["split"] == study.outline.shifted]
    for (factor, baseline, level), rows in table.groupby(
        ["factor", "baseline", "level"], sort=False
    ):
        changes = "; ".join(_change(row) for _, row in rows.iterrows())
        yield (
            f"With {short_name(str(factor))} at {level!s} in place of {baseline!s}, on "
            f"{_shifted(study)}: {changes}."
        )


def _change(row: "pd.Series[Any]") -> str:
    what = {ACCURACY: "accuracy", "same_prediction": "agreement between seeds"}.get(
        row["measure"], f"the {name_of(row['component'], row['measure'])} between seeds"
    )
    span = f"from {row['before']:.2f} to {row['after']:.2f}"
    if pd.isna(row["low"]):
        return f"{what} goes {span}, with too few seeds to say whether that is chance"
    interval = f"95% interval of the change {row['low']:+z.2f} to {row['high']:+z.2f}"
    if row["low"] <= 0 <= row["high"]:
        return f"{what} goes {span}, which may be chance ({interval})"
    return f"{what} {'rises' if row['effect'] > 0 else 'falls'} {span} ({interval})"


def _headline_links(study: StudyTables) -> pd.DataFrame:
    """The paper's own question: keys against predictions, on the shifted split."""
    links = study["link"]
    if links.empty or not study.focus:
        return pd.DataFrame()
    asked = pd.Series(
        {"split": study.outline.shifted, "component": study.focus[0], "measure": study.inside}
        | {"behaviour_split": study.outline.shifted, "behaviour": study.outside}
    )
    return links[(links[asked.index] == asked).all(axis=1)].dropna(subset="correlation")


def _answer(study: StudyTables) -> Iterator[str]:
    question = "whether models alike inside also behave alike"
    links = _headline_links(study)
    if links.empty:
        yield (
            f"This run cannot test {question}. That takes {FEWEST_MODELS} finished models, scored "
            "by a measure of representations and by one of behaviour."
        )
        return
    # The fairest test that could be made: among models that learned, and with width held fixed.
    fairness = [
        links["among"] == "learned",
        links["p_least"] < SIGNIFICANT,
        links["held_fixed"] != "",
    ]
    best = links.iloc[np.lexsort(fairness)[-1]]
    inside = name_of(best["component"], best["measure"])
    given = f"With {best['held_fixed']} held fixed, " if best["held_fixed"] else "Overall, "
    if best["among"] == "learned":
        given = f"Among the {best['models']} that learned the task, {given.lower()}"
    rising = best["correlation"] > 0
    found = (
        f"{given}pairs that are closer in the {inside} agree {'more' if rising else 'less'} on "
        f"{_shifted(study)}"
    )
    if best["p_least"] >= SIGNIFICANT:
        yield f"This run has too few seeds to test {question}: no result could pass. Add seeds."
    elif best["p_value"] >= SIGNIFICANT:
        yield (
            f"This run does not show that models alike inside also behave alike. {given}the "
            f"{inside} has no detectable link to agreement on {_shifted(study)}; with so few "
            "models, a real one could be missed."
        )
    elif best["low"] * best["high"] > 0:
        how = "also behave alike" if rising else "behave less alike"
        yield f"In this run, models alike inside {how}. {found}."
    else:
        yield (
            f"This run is too small to settle {question}. {found}, but the link's interval "
            "includes zero. More seeds would narrow it."
        )


def _each(study: StudyTables, values: "pd.Series[float]") -> str:
    numbers = [f"{value:.2f}" for value in values]
    if study.by_width:
        noun = "widths" if len(values) > 1 else "width"
        return f"{joined(numbers)} for {noun} {joined(values.index)}"
    return joined(
        f"{n} for {study.named(condition)}"
        for n, condition in zip(numbers, values.index, strict=True)
    )


def _learning(study: StudyTables) -> Iterator[str]:
    if study.final.empty:
        return
    sentences, outline = [], study.outline
    trained = study.final[study.models["steps"][study.final.index] > 0][outline.learned_on].dropna()
    if len(trained):
        able = trained >= LEARNED
        sentences.append(
            f"{able.sum()} of the {len(able)} trained models learned the task, reaching {LEARNED} "
            f"on {outline.phrase(outline.learned_on)}."
        )
        if not able.all():
            sentences.append("The others may disagree merely because they guess.")
    means = study.final.groupby(study.models["condition"], sort=False).mean()
    for split in dict.fromkeys([outline.learned_on, outline.shifted]):
        if means[split].isna().any():
            sentences.append(f"Nothing in {split} could be scored.")
        else:
            sentences.append(
                f"On {outline.phrase(split)}, mean accuracy is {_each(study, means[split])}."
            )
    yield " ".join(sentences)


def _trend(values: "pd.Series[float]") -> str:
    steps = np.diff(values)
    if np.ptp(values) < FLAT:
        return "stays level"
    return "rises" if (steps > 0).all() else "falls" if (steps < 0).all() else "has no steady trend"


def _between_seeds(study: StudyTables) -> Iterator[str]:
    if study.points.empty:
        return
    last = study.points[study.points["last"] & (study.points["split"] == study.outline.shifted)]
    sentences = []
    for component, measure in [
        *((name, study.inside) for name in study.focus[:1]),
        (LOGITS, study.outside),
    ]:
        points = last[(last["component"] == component) & (last["measure"] == measure)]
        means = points.groupby("condition")["value"].mean().reindex(study.conditions).dropna()
        if len(means):
            name = (
                "share of same predictions"
                if measure == "same_prediction"
                else name_of(component, measure)
            )
            trend = (
                f", so with width it {_trend(means)}" if study.by_width and len(means) > 1 else ""
            )
            sentences.append(f"The {name} is {_each(study, means)}{trend}.")
    if (
        paper.applies_to(study.outline)
        and study.by_width
        and len(study.conditions) > 1
        and study.leading() == ("cka", "same_prediction")
    ):
        sentences.append("Friedman et al. (2023) saw the first rise and the second fall.")
    if sentences:
        yield f"Between seeds, on {_shifted(study)}, t{' '.join(sentences)[1:]}"


def _links(study: StudyTables) -> Iterator[str]:
    if (headline := _headline_links(study)).empty:
        return
    sentences = []
    for among, links in headline.groupby("among", sort=False):
        who = "all {} models" if among == "all" else "the {} models that learned the task"
        numbers = [
            in_numbers(link)
            + (f" with {link['held_fixed']} held fixed" if link["held_fixed"] else "")
            for _, link in links.iterrows()
        ]
        count = links["models"].iloc[0]
        sentences.append(
            f"Over the pairs of {who.format(count)}, the link is {', and '.join(numbers)}."
        )
    yield " ".join(sentences)


def _leader(study: StudyTables) -> Iterator[str]:
    if (table := study["leaderboard"]).empty or pd.isna(table["correlation_held"].iloc[0]):
        return
    best = table.iloc[0]
    held = best.filter(like="_held").rename(lambda name: name.removesuffix("_held"))
    if held["p_least"] * len(table) >= 1:
        yield "There are too few seeds to rank the measures. That takes about twenty."
        return
    yield (
        f"As a way to predict agreement on {_shifted(study)} from "
        f"{study.outline.phrase(study.outline.familiar)} alone, with "
        f"{study.held} held fixed, the best of {table['correlation_held'].count()} tried is "
        f"{best['measure']} of {best['component']}, at {in_numbers(held)}. {adjusted(held)}."
    )


def _parting(study: StudyTables) -> Iterator[str]:
    if study.parting.empty:
        return
    places = []
    for condition, stitches in study.parting.groupby("condition", sort=False):
        if len(shares := blame(stitches)):
            name = study.named(str(condition))
            places.append(f"{shares.index[0]} ({shares.iloc[0]:.0%}) for {name}")
    if places:
        yield (
            f"Where two seeds disagree on {_shifted(study)}, the one part that most often brings a "
            f"model round to the other's prediction is {joined(places)}."
        )


def _sees_future(study: StudyTables) -> Iterator[str]:
    seeing = study.models[study.models["family"].isin(SEES_FUTURE)]["architecture"].unique()
    if len(seeing):
        yield (
            f"The encoder families ({joined(seeing)}) see the future: the whole "
            "sentence, with only its answers hidden. Their task differs from the others', so "
            "their accuracy and loss do not rank them against the rest."
        )


def _claims(study: StudyTables) -> Iterator[str]:
    verdicts = list(study["claims"].get("verdict", []))
    if set(verdicts) - {"not tested"}:
        kinds = ("holds", "contradicted", "inconclusive", "not tested")
        counts = ", ".join(f"{kind} {verdicts.count(kind)}" for kind in kinds if kind in verdicts)
        yield f"Verdicts on the paper's {len(verdicts)} claims, at this run's budget: {counts}."
