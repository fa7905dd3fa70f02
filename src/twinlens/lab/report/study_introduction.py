"""What a study did: its task and its models."""

from twinlens.errors import counted, joined
from twinlens.lab import paper
from twinlens.lab.analysis.effects import ordered_levels
from twinlens.lab.analysis.study_tables import StudyTables
from twinlens.lab.study.conditions import short_name, swept
from twinlens.lens.report.page import Paragraph

_NOUNS = {"decoder": "Transformer", "rnn": "recurrent network", "lstm": "LSTM"}


def opening(study: StudyTables) -> list[Paragraph]:
    outline = study.outline
    task = outline.description or "Read an example from the left, and predict its next token."
    example = outline.worked_example or f"One example: {outline.example[:100]}"
    if most := study.facts.get("likeness_sample"):
        task += (
            f" Representational similarity is measured on up to {most:,} examples of each split. "
            "Final accuracy and agreement are measured on all of them."
        )
    return [Paragraph("The task", task, example)]


def subtitle(study: StudyTables) -> str:
    """What was compared, in one line."""
    # The title of the paper's task would mean nothing to a newcomer.
    of_paper = paper.applies_to(study.outline)
    task = paper.TASK_IN_WORDS if of_paper else study.outline.title
    text = f"This is a study on {task}. {_models(study)}"
    if len(able := study.has_learned):
        whom = "them" if len(able) == len(study.models) else "those that finished"
        how_many = "All" if able.all() else able.sum() or "None"
        text += f" {how_many} of {whom} learned the task."
    if diverged := int((study.models["state"] == "diverged").sum()):
        text += f" Training diverged for {counted(diverged, 'model')}."
    return text


def _models(study: StudyTables) -> str:
    trained = study.models[study.models["steps"] > 0]
    if trained.empty:
        return "Its one model has weights that were set by hand."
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
        steps = f" for {counted(study.steps, 'step')}"
    seeds = counted(trained["seed"].nunique(), "seed")
    models = counted(len(trained), noun)
    return f"It trains {models}{steps} ({'; '.join(kinds)}), with {seeds} of each."
