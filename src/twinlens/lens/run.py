"""The one way into the lens: subjects, inputs and requests go in; scores and warnings come out."""

from collections.abc import Callable, Mapping, Sequence

from twinlens.lens.engine.passes import Progress, Settings, score_in_passes
from twinlens.lens.engine.permuting import add_p_values
from twinlens.lens.engine.scores import Outcome
from twinlens.lens.engine.steps import Steps, in_turn
from twinlens.lens.requests import Request
from twinlens.lens.roles.kind import score_by_running
from twinlens.lens.subjects import Opened
from twinlens.lens.tables import doubt, obstacle, pair_tables

Stages = Callable[[str], Progress]
"""It is given each stage's title, and returns who to tell how far that stage is."""


def unwatched(title: str) -> Progress:
    return lambda share: None


def run(opened: Opened, requests: Sequence[Request], settings: Settings) -> Outcome:
    return run_sets({"": opened}, {"": requests}, settings)[""]


def run_sets(
    sets: Mapping[str, Opened],
    requests: Mapping[str, Sequence[Request]],
    settings: Settings,
    stages: Stages = unwatched,
) -> dict[str, Outcome]:
    """The same subjects on several sets of inputs. Each set is scored just as it would be alone."""
    works = {
        split: _steps(opened, requests[split], settings, stages, f" on {split}" if split else "")
        for split, opened in sets.items()
    }
    return in_turn(works, next(iter(sets.values())).subjects)


def _steps(
    opened: Opened, requests: Sequence[Request], settings: Settings, stages: Stages, on: str
) -> Steps:
    by_role = [each for each in requests if each.kind.runs_models]
    apart = [each for each in requests if each.kind.behavioural and opened.outputs]
    elsewhere = {*by_role, *apart}
    together = [each for each in requests if each not in elsewhere]

    outcome, tables = Outcome(), pair_tables(opened.subjects)
    # Roles come first, because their samples must be taken before a generator is used up.
    for score, title, where, some in (
        (score_by_running, "Running the models", opened, by_role),
        (score_in_passes, "Comparing", opened, together),
        (score_in_passes, "Comparing outputs", opened.outputs or opened, apart),
    ):
        for request in some:
            if reason := request.obstacle(where.subjects) or obstacle(request, tables):
                outcome.leave_empty(request, reason)
        if possible := [request for request in some if request not in outcome.records]:
            outcome.extend((yield from score(where, possible, settings, stages(title + on))))
    for request in together if tables else ():
        if not obstacle(request, tables):
            outcome.add_note(request, doubt(request, tables))
    for behavioural, where in ((False, opened), (True, opened.outputs or opened)):
        some = [each for each in requests if each.kind.behavioural == behavioural]
        if settings.permutations and some:
            yield from add_p_values(where, some, outcome, settings, stages(f"Permuting{on}"))
    outcome.records = {each: outcome.records[each] for each in (*together, *apart, *by_role)}
    outcome.warnings += opened.noticed
    return outcome
