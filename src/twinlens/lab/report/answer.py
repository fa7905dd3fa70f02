"""A study's answer, in a few sentences that claim no more than its tables show."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from twinlens.lab.analysis.effects import ACCURACY, ordered_levels
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.charts import NAMES
from twinlens.lab.study.conditions import as_text, short_name, swept
from twinlens.lens.report.summary import SIGNIFICANT
from twinlens.lens.stats.mantel import FEWEST_MODELS
from twinlens.lens.subjects import LOGITS


def answer(study: StudyTables) -> list[str]:
    return [*_sweep(study), *_two_seeds(study), _link(study)]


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


def _sweep(study: StudyTables) -> Iterator[str]:
    """Each factor's last value against its first. To pick the value that did most would flatter
    it."""
    if (table := study["effects"]).empty:
        return
    shifted = study.outline.shifted
    for factor, rows in table[table["split"] == shifted].groupby("factor", sort=False):
        last = rows[rows["level"] == rows["level"].iloc[-1]]
        last = last.sort_values("measure", key=lambda names: names != study.outside, kind="stable")
        changes = "; ".join(
            change(row, with_interval=row["measure"] == study.outside) for _, row in last.iterrows()
        )
        more = len(ordered_levels(study.models, str(factor))) > 2
        others = " Its other values are given below." if more else ""
        if ((last["low"] <= 0) & (last["high"] >= 0)).any():
            others += " More seeds would tell small changes from chance."
        if not study.has_learned.all():
            others += " This counts models that did not learn the task."
        where = study.outline.phrase(shifted)
        yield f"{setting_changed(last.iloc[0])}, on {where}: {changes}.{others}"


def _two_seeds(study: StudyTables) -> Iterator[str]:
    """Among the models that learned the task, if two of those differ only in seed."""
    if (pairs := study.seed_pairs).empty:
        return
    able = study.has_learned.index[study.has_learned]
    both_learned = pairs["model_a"].isin(able) & pairs["model_b"].isin(able)
    if both_learned.any():
        pairs = pairs[both_learned]

    familiar, shifted = study.outline.familiar, study.outline.shifted

    def values(component: str, measure: str, split: str = shifted) -> "pd.Series[float]":
        cell = pairs[["component", "measure", "split"]] == [component, measure, split]
        return pairs["value"][cell.all(axis=1)]

    found = []
    if study.focus and len(inside := values(study.focus[0], study.inside)):
        name = NAMES.get(study.inside, study.inside)
        untrained = _untrained(study, pairs[pairs["split"] == shifted])
        floor = "" if pd.isna(untrained) else f"; {untrained:.2f} before training"
        found.append(f"score {inside.mean():.2f} for likeness inside ({name}{floor})")
    if len(outside := values(LOGITS, study.outside)):
        if study.outside == "same_prediction":
            found.append(f"disagree on {1 - outside.mean():.1%} of predictions")
            if familiar != shifted and len(usual := values(LOGITS, study.outside, familiar)):
                found[-1] += (
                    f" (against {1 - usual.mean():.1%} on {study.outline.phrase(familiar)})"
                )
        else:
            found.append(f"score {outside.mean():.2f} in behaviour ({study.outside})")
    if not found:
        return
    who, caveat = "two models that learned the task and differ only in their seed", ""
    if not both_learned.any():
        who = "two models that differ only in their seed"
        if len(study.has_learned):
            caveat = " In each pair one or both did not learn the task, and may just be guessing."
    where = study.outline.phrase(study.outline.shifted)
    average = "on average over the settings" if swept(study.models) else "on average"
    yield f"Take {who}. On {where}, they {', and '.join(found)}, {average}.{caveat}"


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
