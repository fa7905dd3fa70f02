"""What a study found, in sentences computed from its tables."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from twinlens.models.blueprint import SEES_FUTURE
from twinlens.report.link_words import SIGNIFICANT, in_numbers, strongest
from twinlens.report.similarity_figures import name_of
from twinlens.report.study_tables import LEARNED, StudyTables
from twinlens.subjects import LOGITS

FLAT = 0.02
"""Means that lie within this of each other are called level."""


def findings(study: StudyTables) -> list[str]:
    parts = (_answer, _learning, _between_seeds, _links, _different_tasks)
    return [sentence for part in parts for sentence in part(study)]


def _joined(items: Iterable[Any]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def _named(study: StudyTables, kins: list[str]) -> str:
    return ("width" + "s" * (len(kins) > 1) + " ") * study.by_width + _joined(kins)


def _headline_links(study: StudyTables) -> pd.DataFrame:
    """The paper's own question: keys against predictions, on unseen depths."""
    links = study["link"]
    if links.empty or not study.focus:
        return pd.DataFrame()
    asked = pd.Series(
        {"split": "unseen_depth", "component": study.focus[0], "measure": study.inside}
        | {"behaviour_split": "unseen_depth", "behaviour": study.outside}
    )
    return links[(links[asked.index] == asked).all(axis=1)].dropna(subset="correlation")


def _answer(study: StudyTables) -> Iterator[str]:
    links = _headline_links(study)
    if links.empty:
        yield "There are too few scores to test whether models alike inside also behave alike."
        return
    # The fairest test that could be made: among models that learned, and with width held fixed.
    best = links.iloc[np.lexsort([links["among"] == "learned", links["held_fixed"] != ""])[-1]]
    inside = name_of(best["component"], best["measure"])
    given = f"With {best['held_fixed']} held fixed, " if best["held_fixed"] else "Overall, "
    if best["among"] == "learned":
        given = f"Among those that learned the task, {given.lower()}"
    if best["p_value"] >= SIGNIFICANT:
        yield (
            f"This run does not show that models alike inside also behave alike. {given}the "
            f"{inside} has no detectable link to agreement on unseen depths; with "
            f"{best['models']} models, a real one could be missed."
        )
        return
    how, agree = (
        ("also behave alike", "more") if best["correlation"] > 0 else ("behave less alike", "less")
    )
    detail = f"{given}pairs that are closer in the {inside} agree {agree} on unseen depths"
    if best["low"] * best["high"] > 0:
        yield f"In this run, models alike inside {how}. {detail}."
    else:
        yield (
            f"This run hints that models alike inside {how}. {detail}, but {best['models']} "
            "models are too few to say how strongly."
        )


def _learning(study: StudyTables) -> Iterator[str]:
    if study.final.empty or study.final["unseen_structure"].isna().any():
        return
    means = study.final.groupby(study.models["kin"], sort=False).mean()
    kins, able = list(means.index), study.final["unseen_structure"] >= LEARNED
    structure, depth = (
        _joined(f"{value:.2f}" for value in means[split])
        for split in ("unseen_structure", "unseen_depth")
    )
    deeper = "" if means["unseen_depth"].isna().any() else f", and {depth} on unseen depths"
    text = (
        f"{able.sum()} of the {len(able)} models learned the task, reaching {LEARNED} on unseen "
        f"structures. For {_named(study, kins)}, mean accuracy is {structure} there{deeper}."
    )
    if not able.all():
        text += " Models that have not learned it may disagree merely because they guess."
    yield text


def _trend(values: "pd.Series[float]") -> str:
    steps = np.diff(values)
    if np.ptp(values) < FLAT:
        return "stays level"
    return "rises" if (steps > 0).all() else "falls" if (steps < 0).all() else "has no steady trend"


def _between_seeds(study: StudyTables) -> Iterator[str]:
    if study.points.empty or not study.focus:
        return
    last = study.points[
        (study.points["step"] == study.steps) & (study.points["split"] == "unseen_depth")
    ]
    panels = [(study.focus[0], study.inside), (LOGITS, study.outside)]
    means = last.groupby(["kin", "component", "measure"])["value"].mean().unstack([1, 2])
    means = means.reindex(index=study.kins, columns=panels).dropna()
    if means.empty:
        return
    inside, outside = (means[panel] for panel in panels)
    agreement = (
        "the share of same predictions" if study.outside == "same_prediction" else study.outside
    )
    text = (
        f"Between seeds, on unseen depths, the {name_of(*panels[0])} is "
        f"{_joined(f'{value:.2f}' for value in inside)} for {_named(study, list(means.index))}, "
        f"and {agreement} is {_joined(f'{value:.2f}' for value in outside)}."
    )
    if study.by_width and len(means) > 1:
        first, second = _trend(inside), _trend(outside)
        both = f"each {first}" if first == second else f"the first {first} and the second {second}"
        text += f" With width, {both}."
        if (study.inside, study.outside) == ("cka", "same_prediction"):
            text += " Friedman et al. (2023) saw the first rise and the second fall."
    yield text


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
    family = study["link"].query(
        "split == 'in_distribution' and behaviour_split == 'unseen_depth' and among == 'all'"
    )
    family = family[(family["behaviour"] == study.outside) & (family["held_fixed"] != "")]
    yield " ".join(sentences)
    if best := strongest(family):
        held = family["held_fixed"].iloc[0]
        yield (
            "As a way to predict agreement on unseen depths from in-distribution inputs alone, "
            f"with {held} held fixed, {best}"
        )


def _different_tasks(study: StudyTables) -> Iterator[str]:
    seeing = study.models[study.models["family"].isin(SEES_FUTURE)]["architecture"].unique()
    if len(seeing):
        yield (
            f"The encoder families ({_joined(seeing)}) see the future: every opener of the "
            "sentence, and where each closer stands. Their task differs from the others', so "
            "their accuracy and loss do not rank them against the rest."
        )
