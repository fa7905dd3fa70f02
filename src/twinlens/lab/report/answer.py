"""A study's answer, in a few sentences that claim no more than its tables show."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from twinlens.errors import joined
from twinlens.lab.analysis.effects import ACCURACY, ordered_levels
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import NAMES
from twinlens.lab.report.claim_listings import tally
from twinlens.lab.report.wording import what_is_counted
from twinlens.lab.study.conditions import as_text, short_name, swept
from twinlens.lens.components import LOGITS
from twinlens.lens.report.digits import percent
from twinlens.lens.report.summary import SIGNIFICANT
from twinlens.lens.stats.mantel import FEWEST_MODELS

FLAT = 0.02
"""Means that lie within this of each other are called level."""


def answer(study: StudyTables) -> list[str]:
    return [*_sweep(study), *_two_seeds(study), _link(study), *tally(study)]


def headline(study: StudyTables) -> str:
    """The answer's first finding, as a title."""
    where = study.outline.phrase(study.outline.shifted)
    for last in _last_levels(study):
        first = last.iloc[0]
        return f"{setting_changed(first)}, on {where}, {change(first, with_interval=False)}"
    pairs, learned = _fairest_pairs(study)
    if not (found := _scores(study, pairs, with_baselines=False)):
        return "No two seeds of one kind have been compared"
    which = "learned the task from different seeds" if learned else "differ only in their seed"
    return f"On {where}, models that {which} {found}"


def condition_means(study: StudyTables) -> dict[tuple[str, str], "pd.Series[float]"]:
    """Inside and in behaviour: the mean between each condition's seeds, on the shifted split."""
    if study.points.empty:
        return {}
    last = study.points[study.points["last"] & (study.points["split"] == study.outline.shifted)]
    found = {}
    for key in [*((name, study.inside) for name in study.focus[:1]), (LOGITS, study.outside)]:
        points = last[(last["component"] == key[0]) & (last["measure"] == key[1])]
        if len(points):
            means = points.groupby("condition")["value"].mean()
            found[key] = means.reindex(study.conditions).dropna()
    return found


def trend(values: "pd.Series[float]") -> str:
    steps = np.diff(values)
    if np.ptp(values) < FLAT:
        return "stays level"
    return "rises" if (steps > 0).all() else "falls" if (steps < 0).all() else "has no steady trend"


def across_conditions(study: StudyTables) -> str:
    """What `condition_means` show, as a title."""
    said = []
    for (_, measure), means in condition_means(study).items():
        name = "agreement" if measure == "same_prediction" else NAMES.get(measure, measure)
        if len(means) == 1:
            said.append(f"{name} is {means.iloc[0]:.2f}")
        elif study.ordered:
            said.append(f"{name} {trend(means)}")
        else:
            said.append(f"{name} is highest for {study.named(str(means.idxmax()))}")
    rising = f"As {study.held} grows, " if study.ordered and len(study.conditions) > 1 else ""
    return f"{rising or 'Between seeds, '}{joined(said)}"


def setting_changed(effect: "pd.Series[Any]") -> str:
    level, baseline = as_text(effect["level"]), as_text(effect["baseline"])
    return f"With {short_name(effect['factor'])} at {level} in place of {baseline}"


def change(effect: "pd.Series[Any]", *, with_interval: bool) -> str:
    """One row of the table of effects. It rises or falls only if its interval excludes zero."""
    measure = effect["measure"]
    shares = {ACCURACY: "accuracy", "same_prediction": "agreement between seeds"}
    what = shares.get(measure, f"{NAMES.get(measure, measure)} between seeds")
    form = ".1%" if measure in shares else ".2f"
    span = f"from {effect['before']:{form}} to {effect['after']:{form}}"
    if pd.isna(effect["low"]):
        return f"{what} goes {span} (too few seeds to rule out chance)"
    if effect["low"] <= 0 <= effect["high"]:
        found = f"{what} goes {span}, which may be chance"
    else:
        found = f"{what} {'rises' if effect['effect'] > 0 else 'falls'} {span}"
    if not with_interval:
        return found
    ends = f"{effect['low']:+z.2f} to {effect['high']:+z.2f}"
    if measure in shares:
        ends = f"{100 * effect['low']:+z.1f} to {100 * effect['high']:+z.1f} points"
    return f"{found} (95% interval of the change {ends})"


def _last_levels(study: StudyTables) -> Iterator[pd.DataFrame]:
    """The effects of each factor's last value against its first, with that on behaviour first.
    To pick the value that did most would flatter it."""
    if (table := study["effects"]).empty:
        return
    for _, rows in table[table["split"] == study.outline.shifted].groupby("factor", sort=False):
        last = rows[rows["level"] == rows["level"].iloc[-1]]
        yield last.sort_values("measure", key=lambda names: names != study.outside, kind="stable")


def _sweep(study: StudyTables) -> Iterator[str]:
    for last in _last_levels(study):
        changes = "; ".join(
            change(row, with_interval=row["measure"] == study.outside) for _, row in last.iterrows()
        )
        more = len(ordered_levels(study.models, last["factor"].iloc[0])) > 2
        others = what_is_counted(study) if last["measure"].nunique() > 1 else ""
        others += " Its other values are given below." if more else ""
        if ((last["low"] <= 0) & (last["high"] >= 0)).any():
            others += " More seeds would tell small changes from chance."
        if not study.has_learned.all():
            others += " This counts models that did not learn the task."
        where = study.outline.phrase(study.outline.shifted)
        yield f"{setting_changed(last.iloc[0])}, on {where}: {changes}.{others}"


def _fairest_pairs(study: StudyTables) -> tuple[pd.DataFrame, bool]:
    """The pairs of seeds that both learned the task, and True; or failing any, all of them."""
    if (pairs := study.seed_pairs).empty:
        return pairs, False
    able = study.has_learned.index[study.has_learned]
    both = pairs["model_a"].isin(able) & pairs["model_b"].isin(able)
    return (pairs[both], True) if both.any() else (pairs, False)


def _scores(study: StudyTables, pairs: pd.DataFrame, *, with_baselines: bool) -> str:
    if pairs.empty:
        return ""
    familiar, shifted = study.outline.familiar, study.outline.shifted

    def values(component: str, measure: str, split: str = shifted) -> "pd.Series[float]":
        cell = pairs[["component", "measure", "split"]] == [component, measure, split]
        return pairs["value"][cell.all(axis=1)]

    found = []
    if study.focus and len(inside := values(study.focus[0], study.inside)):
        name = NAMES.get(study.inside, study.inside)
        untrained = _untrained(study, pairs[pairs["split"] == shifted])
        shown = with_baselines and not pd.isna(untrained)
        floor = f"; {untrained:.2f} before training" if shown else ""
        found.append(f"score {inside.mean():.2f} for likeness inside ({name}{floor})")
    if len(outside := values(LOGITS, study.outside)):
        if study.outside == "same_prediction":
            found.append(f"disagree on {percent(1 - outside.mean())} of predictions")
            usual = values(LOGITS, study.outside, familiar)
            if with_baselines and familiar != shifted and len(usual):
                where = study.outline.phrase(familiar)
                found[-1] += f" (against {percent(1 - usual.mean())} on {where})"
        else:
            found.append(f"score {outside.mean():.2f} in behaviour ({study.outside})")
    return ", and ".join(found)


def _two_seeds(study: StudyTables) -> Iterator[str]:
    pairs, learned = _fairest_pairs(study)
    if not (found := _scores(study, pairs, with_baselines=True)):
        return
    who, caveat = "two models that learned the task and differ only in their seed", ""
    if not learned:
        who = "two models that differ only in their seed"
        if len(study.has_learned):
            caveat = " In each pair one or both did not learn the task, and may just be guessing."
    where = study.outline.phrase(study.outline.shifted)
    average = "on average over the settings" if swept(study.models) else "on average"
    yield f"Take {who}. On {where}, they {found}, {average}.{caveat}"


def _untrained(study: StudyTables, pairs: pd.DataFrame) -> float:
    """The mean score inside that these pairs had at step 0."""
    keys = ["model_a", "model_b", "split", "component", "measure"]
    inside = pairs[(pairs["component"] == study.focus[0]) & (pairs["measure"] == study.inside)]
    at_first = inside[keys].merge(study.scores[study.scores["step"] == 0], on=keys)
    return float(at_first["value"].mean())


def headline_links(study: StudyTables) -> pd.DataFrame:
    """The paper's own question: keys against predictions, on the shifted split."""
    links = study["link"]
    if links.empty or not study.focus:
        return pd.DataFrame()
    asked = pd.Series(
        {"split": study.outline.shifted, "component": study.focus[0], "measure": study.inside}
        | {"behaviour_split": study.outline.shifted, "behaviour": study.outside}
    )
    return links[(links[asked.index] == asked).all(axis=1)].dropna(subset="correlation")


def _link(study: StudyTables) -> str:
    question = "whether models alike inside also behave alike"
    links = headline_links(study)
    if links.empty:
        return (
            f"This run cannot test {question}. That takes {FEWEST_MODELS} finished "
            f"{study.linked}, with scores inside and in behaviour that differ from pair to pair."
        )
    # The fairest test that could be made: among models that learned, and with width held fixed.
    fairness = [
        links["among"] == "learned",
        links["p_least"] < SIGNIFICANT,
        links["held_fixed"] != "",
    ]
    best = links.iloc[np.lexsort(fairness)[-1]]
    if best["p_least"] >= SIGNIFICANT:
        return (
            f"This run has too few seeds to test {question}: no result could be told from chance. "
            "Add seeds."
        )
    given = f"Among all {best['models']} {study.linked}"
    if best["among"] == "learned":
        given = f"Among the {best['models']} {study.linked} that learned"
    if swept(study.models):
        given += ", with each pair's scores averaged over the settings"
    if best["held_fixed"] and (not swept(study.models) or "width" in study.varying):
        given += f", and allowing for {best['held_fixed']}"
    strength = f"rank correlation {best['correlation']:z.2f}"
    if best["p_value"] >= SIGNIFICANT:
        return (
            f"This run leaves open {question}. {given}, the link between likeness and agreement "
            f"({strength}) could be chance; with so few, a real one could be missed."
        )
    rising = best["correlation"] > 0
    found = (
        f"{given}, pairs that are more alike inside agree {'more' if rising else 'less'} "
        f"({strength})"
    )
    if best["low"] * best["high"] > 0:
        how = "also behave alike" if rising else "behave less alike"
        return f"In this run, models alike inside {how}. {found}."
    return (
        f"This run is too small to settle {question}. {found}, but the true correlation could "
        "still be zero. More seeds would tell."
    )
