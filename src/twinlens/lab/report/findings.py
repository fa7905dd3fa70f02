"""What a study found, in more detail than its answer gives."""

from collections.abc import Iterator

import pandas as pd

from twinlens.errors import joined
from twinlens.lab import paper
from twinlens.lab.analysis.study_tables import LEARNED, StudyTables
from twinlens.lab.models.blueprint import SEES_FUTURE
from twinlens.lab.report.answer import (
    change,
    condition_means,
    headline_correlations,
    setting_changed,
    trend,
)
from twinlens.lab.report.wording import (
    component_in_words,
    score_in_words,
    split_in_words,
    what_is_counted,
)
from twinlens.lab.study.conditions import swept
from twinlens.lens.report.summary import adjusted, in_numbers
from twinlens.lens.roles.parting import blame, increment

FEWEST_RANKED = 20
"""With fewer models, the measures' intervals are too wide to put them in any order."""


def findings(study: StudyTables) -> list[str]:
    parts = [
        _learning,
        _effects,
        _between_seeds,
        _correlations,
        _best_predictor,
        _patching_attribution,
        _sees_future,
    ]
    return [sentence for part in parts for sentence in part(study)]


def _shifted(study: StudyTables) -> str:
    return study.outline.phrase(study.outline.shifted)


def _effects(study: StudyTables) -> Iterator[str]:
    if (table := study["effects"]).empty:
        return
    table = table[table["split"] == study.outline.shifted]
    for _, rows in table.groupby(["factor", "baseline", "level"], sort=False):
        changes = "; ".join(change(row, with_interval=True) for _, row in rows.iterrows())
        yield f"{setting_changed(rows.iloc[0])}, on {_shifted(study)}, {changes}."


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
            sentences.append("Models that did not learn it may disagree only because they guess.")
    means = study.final.groupby(study.models["condition"], sort=False).mean()
    for split in dict.fromkeys([outline.learned_on, outline.shifted]):
        where = split_in_words(outline, split)
        if means[split].isna().any():
            sentences.append(f"Nothing could be scored on {where}.")
        else:
            sentences.append(f"On {where}, mean accuracy is {_each(study, means[split], '.1%')}.")
    yield " ".join(sentences) + what_is_counted(study)


def _between_seeds(study: StudyTables) -> Iterator[str]:
    sentences = []
    for (component, measure), means in condition_means(study).items():
        form = ".1%" if measure == "same_prediction" else ".2f"
        so = f", so it {trend(means)} as width grows" if study.by_width and len(means) > 1 else ""
        name = score_in_words(component, measure)
        sentences.append(f"{name[0].upper()}{name[1:]} is {_each(study, means, form)}{so}.")
    if (
        sentences
        and paper.applies_to(study.outline)
        and study.by_width
        and len(study.conditions) > 1
        and study.leading() == ("cka", "same_prediction")
    ):
        sentences.append(
            "Friedman et al. (2023) found that wider models have more similar representations, "
            "yet agree less often."
        )
    if sentences:
        yield (
            f"These scores compare seeds on {_shifted(study)}, and count every model that "
            f"finished. {' '.join(sentences)}"
        )


def _correlations(study: StudyTables) -> Iterator[str]:
    if (headline := headline_correlations(study)).empty:
        return
    sentences = [
        "A Mantel test gives the rank correlation, ρ, between representational similarity and "
        "agreement over pairs of models."
    ]
    if swept(study.models):
        sentences.append(
            "A seed's models under different settings are not independent, so each pair of seeds "
            "counts once, with its scores averaged over the settings."
        )
    for among, tests in headline.groupby("among", sort=False):
        tests = tests.drop_duplicates(["correlation", "p_value"], keep="last")
        who = "all {} {}" if among == "all" else "the {} {} that learned the task"
        numbers = [
            in_numbers(test)
            + (f" with {test['held_fixed']} held fixed" if test["held_fixed"] else "")
            for _, test in tests.iterrows()
        ]
        count = tests["models"].iloc[0]
        sentences.append(f"Among {who.format(count, study.linked)}, {', and '.join(numbers)}.")
        sentences += [f"Note: {note}." for note in tests["note"].unique() if note]
    yield " ".join(sentences)


def _best_predictor(study: StudyTables) -> Iterator[str]:
    if (table := study["leaderboard"]).empty:
        return
    if (models := table["models"].max()) < FEWEST_RANKED:
        which = " that learned the task" if table["among"].iloc[0] == "learned" else ""
        yield (
            "There are too few seeds to rank the measures by how well they predict agreement. "
            f"A ranking needs {FEWEST_RANKED} {study.linked}{which}, and this run has {models}."
        )
        return
    if pd.isna((best := table.iloc[0])["correlation_held"]):
        return
    held = best.filter(like="_held").rename(lambda name: name.removesuffix("_held"))
    name = best["measure"]
    if best["kind"] != "rival":
        name = score_in_words(best["component"], name)
    yield (
        f"Which measure, computed only on {study.outline.phrase(study.outline.familiar)}, best "
        f"predicts agreement on {_shifted(study)}? With {study.held} held fixed, the best of the "
        f"{table['correlation_held'].count()} tried is {name}, with {in_numbers(held)}. "
        f"{adjusted(held)}."
    )


def _patching_attribution(study: StudyTables) -> Iterator[str]:
    if study.parting.empty:
        return
    places = []
    for condition, stitches in study.parting.groupby("condition", sort=False):
        if len(shares := blame(stitches)):
            name = study.named(str(condition))
            part = component_in_words(shares.index[0])
            share = f"{shares.iloc[0]:.0%} of disagreements"
            if step := increment(stitches, shares.index[0]):
                share = f"a further {share}, on top of {step[1]:.0%} for the layer before"
            places.append(f"{part} for {name} ({share})")
    if places:
        yield (
            f"Patching attribution looks at the predictions on which two seeds disagree, on "
            f"{_shifted(study)}. It patches one model's activations into the other, one component "
            "at a time. The component that most often makes the second model adopt the first "
            f"model's prediction is {joined(places)}."
        )


def _sees_future(study: StudyTables) -> Iterator[str]:
    seeing = study.models[study.models["family"].isin(SEES_FUTURE)]["architecture"].unique()
    if len(seeing):
        yield (
            f"The encoder families ({joined(seeing)}) see the whole sentence, including later "
            "tokens, with only the targets masked. That is a different task, so their accuracy "
            "and loss cannot be compared with those of the other models."
        )
