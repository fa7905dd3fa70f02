"""Which measures a study takes, and when."""

from twinlens.measures.choice import Choice, choose_all
from twinlens.measures.registry import REGISTRY
from twinlens.study.config import Analysis


def at_last_step(analysis: Analysis) -> list[Choice]:
    return choose_all([*analysis.measures, *analysis.role_measures])


def only_ranked(analysis: Analysis) -> list[Choice]:
    """Those taken for the leaderboard alone: in distribution, with no interval and no floor."""
    built_in = [name for name, each in REGISTRY.items() if each.built_in]
    wanted = built_in if analysis.ranked_measures == "all" else analysis.ranked_measures
    taken = {choice.label for choice in at_last_step(analysis)}
    return [choice for choice in choose_all(wanted) if choice.label not in taken]


def every_choice(analysis: Analysis) -> list[Choice]:
    return [*at_last_step(analysis), *choose_all(analysis.earlier_measures), *only_ranked(analysis)]
