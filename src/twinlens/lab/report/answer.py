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
    return [*_sweep(study), *_two_seeds(study), _correlation_with_behaviour(study), *tally(study)]


def headline(study: StudyTables) -> str:
    """The answer's first finding, as a title."""
    where = study.outline.phrase(study.outline.shifted)
    for last in _last_levels(study):
        first = last.iloc[0]
        return f"{setting_changed(first)}, on {where}, {change(first, with_interval=False)}"
    pairs, learned = _fairest_pairs(study)
    findings = []
    if (similarity := _mean_similarity(study, pairs)) is not None:
        findings.append(f"have a {_similarity_name(study)} of {similarity:.2f}")
    if behaviour := _behaviour(study, pairs):
        findings.append(behaviour)
    if not findings:
        return "No two models that differ only in their seed have been compared"
    which = "learned the task from different seeds" if learned else "differ only in their seed"
    return f"On {where}, models that {which} {', and '.join(findings)}"


def condition_means(study: StudyTables) -> dict[tuple[str, str], "pd.Series[float]"]:
    """The mean similarity and agreement between each condition's seeds, out of distribution."""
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
    for (component, measure), means in condition_means(study).items():
        name = NAMES.get(measure, measure)
        if measure == "same_prediction":
            name = "agreement"
        elif component != LOGITS:
            name = f"similarity ({name})"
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
    Picking the value with the largest effect would exaggerate it."""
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
        others += " The setting's other values are given below." if more else ""
        if ((last["low"] <= 0) & (last["high"] >= 0)).any():
            others += " More seeds would help to tell small changes from chance."
        if not study.has_learned.all():
            others += " These means include models that did not learn the task."
        where = study.outline.phrase(study.outline.shifted)
        yield f"{setting_changed(last.iloc[0])}, on {where}, {changes}.{others}"


def _fairest_pairs(study: StudyTables) -> tuple[pd.DataFrame, bool]:
    """The pairs of seeds that both learned the task, and True; or failing any, all of them."""
    if (pairs := study.seed_pairs).empty:
        return pairs, False
    able = study.has_learned.index[study.has_learned]
    both = pairs["model_a"].isin(able) & pairs["model_b"].isin(able)
    return (pairs[both], True) if both.any() else (pairs, False)


def _mean(pairs: pd.DataFrame, component: str, measure: str, split: str) -> float | None:
    if pairs.empty:
        return None
    wanted = pairs[["component", "measure", "split"]] == [component, measure, split]
    values = pairs["value"][wanted.all(axis=1)]
    return float(values.mean()) if len(values) else None


def _mean_similarity(study: StudyTables, pairs: pd.DataFrame) -> float | None:
    if not study.focus:
        return None
    return _mean(pairs, study.focus[0], study.inside, study.outline.shifted)


def _similarity_name(study: StudyTables) -> str:
    return f"representational similarity ({NAMES.get(study.inside, study.inside)})"


def _behaviour(study: StudyTables, pairs: pd.DataFrame) -> str:
    """What these pairs do out of distribution, to follow "they". It is empty if none was scored."""
    score = _mean(pairs, LOGITS, study.outside, study.outline.shifted)
    if score is None:
        return ""
    if study.outside == "same_prediction":
        return f"disagree on {percent(1 - score)} of predictions"
    return f"score {score:.2f} on their outputs ({study.outside})"


def _two_seeds(study: StudyTables) -> Iterator[str]:
    pairs, learned = _fairest_pairs(study)
    outline = study.outline
    where = outline.phrase(outline.shifted)
    sentences = []

    if (similarity := _mean_similarity(study, pairs)) is not None:
        sentence = f"On {where}, their {_similarity_name(study)} is {similarity:.2f}"
        untrained = _untrained(study, pairs[pairs["split"] == outline.shifted])
        if not pd.isna(untrained):
            sentence += f", against {untrained:.2f} before training"
        sentences.append(f"{sentence}.")

    if behaviour := _behaviour(study, pairs):
        sentence = f"They {behaviour} there" if sentences else f"On {where}, they {behaviour}"
        agreement = _mean(pairs, LOGITS, "same_prediction", outline.familiar)
        if agreement is not None and outline.familiar != outline.shifted:
            sentence += f", against {percent(1 - agreement)} on {outline.phrase(outline.familiar)}"
        sentences.append(f"{sentence}.")

    if not sentences:
        return
    which = "learned the task and differ" if learned else "differ"
    over = "all such pairs, in all the settings" if swept(study.models) else "all such pairs"
    sentences.append(f"These are means over {over}.")
    if not learned and len(study.has_learned):
        sentences.append(
            "In each pair, one or both models did not learn the task, and may just be guessing."
        )
    yield f"Take two models that {which} only in their seed. {' '.join(sentences)}"


def _untrained(study: StudyTables, pairs: pd.DataFrame) -> float:
    """The mean similarity that these pairs had at step 0."""
    keys = ["model_a", "model_b", "split", "component", "measure"]
    trained = pairs[(pairs["component"] == study.focus[0]) & (pairs["measure"] == study.inside)]
    at_first = trained[keys].merge(study.scores[study.scores["step"] == 0], on=keys)
    return float(at_first["value"].mean())


def headline_correlations(study: StudyTables) -> pd.DataFrame:
    """The Mantel tests of the paper's question: keys against predictions, out of distribution."""
    links = study["link"]
    if links.empty or not study.focus:
        return pd.DataFrame()
    asked = pd.Series(
        {"split": study.outline.shifted, "component": study.focus[0], "measure": study.inside}
        | {"behaviour_split": study.outline.shifted, "behaviour": study.outside}
    )
    return links[(links[asked.index] == asked).all(axis=1)].dropna(subset="correlation")


def _correlation_with_behaviour(study: StudyTables) -> str:
    question = "whether representational similarity predicts behaviour"
    tests = headline_correlations(study)
    if tests.empty:
        return (
            f"This run cannot test {question}. The test needs {FEWEST_MODELS} finished "
            f"{study.linked}, whose similarity and agreement both vary from pair to pair."
        )
    # The fairest test that could be made: among models that learned, and with width held fixed.
    fairness = [
        tests["among"] == "learned",
        tests["p_least"] < SIGNIFICANT,
        tests["held_fixed"] != "",
    ]
    best = tests.iloc[np.lexsort(fairness)[-1]]
    if best["p_least"] >= SIGNIFICANT:
        return (
            f"This run has too few seeds to test {question}: no result could be statistically "
            "significant. Add more seeds."
        )
    given = f"Among all {best['models']} {study.linked}"
    if best["among"] == "learned":
        given = f"Among the {best['models']} {study.linked} that learned the task"
    if swept(study.models):
        given += ", with each pair's scores averaged over the settings"
    if best["held_fixed"] and (not swept(study.models) or "width" in study.varying):
        given += f", and controlling for {best['held_fixed']}"
    correlation = f"{best['correlation']:z.2f}"
    if best["p_value"] >= SIGNIFICANT:
        return (
            f"This run leaves open {question}. {given}, the rank correlation between similarity "
            f"and agreement is {correlation}, which is not significant in a Mantel test. With so "
            f"few {study.linked}, a real correlation could be missed."
        )
    positive = best["correlation"] > 0
    finding = (
        f"{given}, pairs with more similar representations agree {'more' if positive else 'less'} "
        f"often (rank correlation {correlation})"
    )
    if best["low"] * best["high"] > 0:
        how = "also behave more alike" if positive else "behave less alike"
        return f"In this run, models with more similar representations {how}. {finding}."
    return (
        f"This run is too small to settle {question}. {finding}, but the true correlation could "
        "still be zero. More seeds would narrow its interval."
    )
