"""What a study did: the task, the models and what was compared."""

from twinlens.errors import counted, joined
from twinlens.lab import paper
from twinlens.lab.analysis.effects import ordered_levels
from twinlens.lab.analysis.study_tables import LEARNED, StudyTables
from twinlens.lab.charts import NAMES
from twinlens.lab.report.wording import component_in_words, split_in_words
from twinlens.lab.study.conditions import short_name, swept
from twinlens.lens.report.page import Paragraph
from twinlens.lens.report.terms import meaning

_NOUNS = {"decoder": "Transformer", "rnn": "recurrent network", "lstm": "LSTM"}
_CKA = (
    "CKA. That is centred kernel alignment: how far two layers agree on which inputs are alike, "
    "from 0 (not at all) to 1."
)


def opening(study: StudyTables) -> list[Paragraph]:
    outline = study.outline
    task = outline.description or "Read an example from the left, and predict its next token."
    example = outline.worked_example or f"One example: {outline.example[:100]}"
    return [
        Paragraph("The task", task, example),
        Paragraph("What was trained", _trained(study) + _learned(study)),
        Paragraph("What was compared", _compared(study)),
    ]


def subtitle(study: StudyTables) -> str:
    """What was compared, in one line."""
    # The title of the paper's task would mean nothing to a newcomer.
    of_paper = paper.applies_to(study.outline)
    task = "predicting closing brackets" if of_paper else study.outline.title
    return f"A study on {task}. {_models(study)}"


def _models(study: StudyTables) -> str:
    trained = study.models[study.models["steps"] > 0]
    if trained.empty:
        return "Nothing: the model's weights were set by hand."
    architectures, families = trained["architecture"].unique(), trained["family"].unique()
    noun = _NOUNS.get(families[0], "network") if len(families) == 1 else "network"
    widths = sorted(trained["width"].unique())
    kinds = [f"{'widths' if len(widths) > 1 else 'width'} {joined(widths)}"]
    if len(architectures) > 1 or noun == "network":
        kinds.insert(0, joined(architectures))
    kinds += [
        f"{short_name(factor)} {joined(ordered_levels(trained, factor))}"
        for factor in swept(trained)
    ]
    steps = ""
    if trained["steps"].nunique() == 1:
        steps = f", for {counted(study.steps, 'step')}"
    seeds = counted(trained["seed"].nunique(), "seed")
    return f"{counted(len(trained), noun)}{steps}: {'; '.join(kinds)}; {seeds} of each."


def _trained(study: StudyTables) -> str:
    text = (
        f"{_models(study)} Width is the length of a model's activation vectors. A seed sets its "
        "random first weights and the order of its training data."
    )
    if (study.models["steps"] > 0).nunique() > 1:
        text += " Beside them is “construction”, a network whose weights were set by hand."
    return text


def _learned(study: StudyTables) -> str:
    text = ""
    if len(able := study.has_learned):
        where = split_in_words(study.outline, study.outline.learned_on)
        who = f"Of those trained, {able.sum() or 'none'}"
        if len(able) < (study.models["steps"] > 0).sum():
            who = f"Of the {len(able)} scored at their last step, {able.sum() or 'none'}"
        text = f" {who} learned the task, meaning at least {LEARNED:.0%} accuracy on {where}."
    if diverged := int((study.models["state"] == "diverged").sum()):
        text += f" Training diverged for {diverged}."
    return text


def _compared(study: StudyTables) -> str:
    if not study.inside and not study.outside:
        return "No two fully trained models have been compared."
    sentences = [f"Pairs of models, on {split_in_words(study.outline, study.outline.shifted)}."]
    if study.inside and study.focus:
        component = component_in_words(study.focus[0])
        if study.focus[0].endswith(".key"):
            component += " (the vectors by which attention picks a token)"
        name = NAMES.get(study.inside, study.inside)
        said = _CKA if study.inside == "cka" else f"{name}. {meaning(study.measures[study.inside])}"
        sentences.append(f"Inside: {component}, by {said}")
    if study.outside == "same_prediction":
        sentences.append("In behaviour: how often the two predict the same token.")
    elif study.outside:
        said = meaning(study.measures[study.outside])
        sentences.append(f"In behaviour: their outputs, by {study.outside}. {said}")
    return " ".join(sentences)
