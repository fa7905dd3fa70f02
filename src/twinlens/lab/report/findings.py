"""What a study found, in more detail than its answer gives."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from twinlens.errors import joined
from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import LEARNED, StudyTables
from twinlens.lab.models.blueprint import SEES_FUTURE
from twinlens.lab.report.answer import change, headline_links, setting_changed
from twinlens.lab.report.wording import component_in_words, score_in_words, split_in_words
from twinlens.lab.study.conditions import swept
from twinlens.lens.report.summary import adjusted, in_numbers
from twinlens.lens.roles.parting import blame
from twinlens.lens.subjects import LOGITS

FLAT = 0.02
"""Means that lie within this of each other are called level."""


def findings(study: StudyTables) -> list[str]:
    parts = [_learning, _effects, _between_seeds, _links, _leader, _parting, _sees_future, _claims]
    return [sentence for part in parts for sentence in part(study)]


def _shifted(study: StudyTables) -> str:
    return study.outline.phrase(study.outline.shifted)


def _effects(study: StudyTables) -> Iterator[str]:
    if (table := study["effects"]).empty:
        return
    table = table[table["split"] == study.outline.shifted]
    for _, rows in table.groupby(["factor", "baseline", "level"], sort=False):
        changes = "; ".join(change(row, with_interval=True) for _, row in rows.iterrows())
        yield f"{setting_changed(rows.iloc[0])}, on {_shifted(study)}: {changes}."


def _each(study: StudyTables, values: "pd.Series[float]", form: str) -> str:
    numbers = [format(value, form) for value in values]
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
    if len(able := study.has_learned):
        sentences.append(
            f"{able.sum()} of the {len(able)} trained models learned the task, which means "
            f"reaching {LEARNED:.0%} accuracy on {outline.phrase(outline.learned_on)}."
        )
        if not able.all():
            sentences.append("Models that have not may disagree merely because they guess.")
    means = study.final.groupby(study.models["condition"], sort=False).mean()
    for split in dict.fromkeys([outline.learned_on, outline.shifted]):
        where = split_in_words(outline, split)
        if means[split].isna().any():
            sentences.append(f"Nothing could be scored on {where}.")
        else:
            sentences.append(f"On {where}, mean accuracy is {_each(study, means[split], '.1%')}.")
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
            form = ".1%" if measure == "same_prediction" else ".2f"
            trend = (
                f", so with width it {_trend(means)}" if study.by_width and len(means) > 1 else ""
            )
            name = score_in_words(component, measure)
            sentences.append(f"{name[0].upper()}{name[1:]} is {_each(study, means, form)}{trend}.")
    if (
        sentences
        and paper.applies_to(study.outline)
        and study.by_width
        and len(study.conditions) > 1
        and study.leading() == ("cka", "same_prediction")
    ):
        sentences.append(
            "Friedman et al. (2023) found that wider models look more alike inside, yet agree less."
        )
    if sentences:
        yield (
            f"Between seeds, on {_shifted(study)}, and counting every model that finished: "
            f"t{' '.join(sentences)[1:]}"
        )


def _links(study: StudyTables) -> Iterator[str]:
    if (headline := headline_links(study)).empty:
        return
    sentences = [
        "The link between likeness inside and agreement is their rank correlation over pairs of "
        "models, ρ. It is 1 if the pairs that are more alike always agree more, and 0 if the two "
        "are unrelated."
    ]
    if swept(study.models):
        sentences.append(
            "A seed's models under different settings are not independent, so each pair of seeds "
            "counts once, with its scores averaged over the settings."
        )
    for among, links in headline.groupby("among", sort=False):
        links = links.drop_duplicates(["correlation", "p_value"], keep="last")
        who = "all {} {}" if among == "all" else "the {} {} that learned the task"
        numbers = [
            in_numbers(link)
            + (f" with {link['held_fixed']} held fixed" if link["held_fixed"] else "")
            for _, link in links.iterrows()
        ]
        count = links["models"].iloc[0]
        sentences.append(f"Among {who.format(count, study.linked)}, {', and '.join(numbers)}.")
        sentences += [f"Note: {note}." for note in links["note"].unique() if note]
    yield " ".join(sentences)


def _leader(study: StudyTables) -> Iterator[str]:
    if (table := study["leaderboard"]).empty or pd.isna(table["correlation_held"].iloc[0]):
        return
    best = table.iloc[0]
    held = best.filter(like="_held").rename(lambda name: name.removesuffix("_held"))
    if held["p_least"] * len(table) >= 1:
        yield (
            "There are too few seeds to rank the measures by how well they foretell agreement. "
            "That takes about twenty."
        )
        return
    name = best["measure"]
    if best["kind"] != "rival":
        name = score_in_words(best["component"], name)
    yield (
        f"Which measure, taken only on {study.outline.phrase(study.outline.familiar)}, best "
        f"foretells agreement on {_shifted(study)}? With {study.held} held fixed, the best of "
        f"{table['correlation_held'].count()} tried is {name}, at {in_numbers(held)}. "
        f"{adjusted(held)}."
    )


def _parting(study: StudyTables) -> Iterator[str]:
    if study.parting.empty:
        return
    places = []
    for condition, stitches in study.parting.groupby("condition", sort=False):
        if len(shares := blame(stitches)):
            name = study.named(str(condition))
            part = component_in_words(shares.index[0])
            places.append(f"{part} for {name} ({shares.iloc[0]:.0%} of disagreements)")
    if places:
        yield (
            f"Where two seeds disagree on {_shifted(study)}, one's activations were put into the "
            "other, a part at a time. The part that most often changes its prediction to the first "
            f"one's is {joined(places)}."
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
        counts = joined(
            f"“{kind}” for {verdicts.count(kind)}" for kind in kinds if kind in verdicts
        )
        yield (
            f"The verdicts on the {len(verdicts)} claims of Friedman et al. (2023), at this run's "
            f"budget: {counts}."
        )
