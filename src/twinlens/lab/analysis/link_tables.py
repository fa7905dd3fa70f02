"""A study's links and leaderboard: among which models, and with what held fixed."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from twinlens.errors import joined
from twinlens.lab.analysis.ranked_measures import leaderboard
from twinlens.lab.analysis.study_tables import last_step, learned
from twinlens.lab.study.conditions import condition_of, in_words, short_name, swept
from twinlens.lab.study.config import Config, Member
from twinlens.lab.study.sweep import combinations
from twinlens.lens import links
from twinlens.lens.declarations import Declarations
from twinlens.lens.stats.mantel import FEWEST_MODELS

_CELL = ["model_a", "model_b", "split", "component_a", "component_b", "measure", "options"]


class Population(NamedTuple):
    """Models that were trained apart from each other, by name, and their scores."""

    models: pd.DataFrame
    scores: pd.DataFrame


def link_tables(
    tables: Mapping[str, pd.DataFrame],
    config: Config,
    measures: Declarations,
    only_ranked: Sequence[str],
) -> dict[str, pd.DataFrame]:
    """Among all the models, and again among those that learned the task, if only some did."""
    models = tables["models"].query("state == 'finished'").set_index("model")
    if tables["similarity"].empty:
        return {"link": pd.DataFrame(columns=links.COLUMNS)}
    last = last_step(tables["similarity"], models["steps"].to_dict())
    able = learned(tables["accuracy"], tables["models"], config.outline)
    populations = {"all": Population(models, last)}
    if len(able) < len(models):
        populations["learned"] = Population(models.loc[able], last)
    if factors := swept(tables["models"]):
        populations = {
            among: by_seed(config, each.models.index, last) for among, each in populations.items()
        }

    found = []
    for among, (chosen, scores) in populations.items():
        chief = scores[~links.labelled(scores)["measure"].isin(only_ranked)]
        hold = {in_words(tables["models"] if factors else models): list(chosen["condition"])}
        table = links.link_table(chief, measures, list(chosen.index), hold=hold)
        if factors:  # they are held in every link
            table["held_fixed"] = table["held_fixed"].replace("", joined(map(short_name, factors)))
            table = table.drop_duplicates(links.COLUMNS[:6])
        found.append(table.assign(among=among))

    among, (chosen, scores) = "learned", populations.get("learned", populations["all"])
    if len(chosen) < FEWEST_MODELS:
        among, (chosen, scores) = "all", populations["all"]
    return {
        "link": pd.concat([table for table in found if len(table)] or found, ignore_index=True),
        "leaderboard": leaderboard(scores, measures, config.outline, chosen, among),
    }


def by_seed(config: Config, chosen: Collection[str], scores: pd.DataFrame) -> Population:
    """A seed starts alike under every swept value, so its models are not trained apart, and to
    count each would make up a link. They become one: two seeds' score is their mean over the
    settings, each taken with both at that setting.

    A setting counts if at least half of its models are `chosen`, and a seed if it is chosen under
    every setting that counts. So every pair's mean is over the same settings.
    """
    members = list(config.members.values())
    settings = [
        {m.name: _seed_name(m) for m in members if m.name in chosen and _has(m, values)}
        for values in combinations(config.factors)
    ]
    seeds = {_seed_name(member): member for member in members}
    settings = [names for names in settings if 2 * len(names) >= len(seeds)]
    kept = [seed for seed in seeds if settings and all(seed in s.values() for s in settings)]
    models = pd.DataFrame(
        {
            "architecture": [seeds[name].architecture for name in kept],
            "width": [seeds[name].plan.width for name in kept],
            "condition": [condition_of(seeds[n].architecture, seeds[n].plan.width) for n in kept],
        },
        index=kept,
    )
    if not kept:
        return Population(models, scores[:0])
    renamed = pd.concat(
        scores.assign(model_a=scores["model_a"].map(names), model_b=scores["model_b"].map(names))
        for names in settings
    )
    renamed = renamed[renamed["model_a"].isin(kept) & renamed["model_b"].isin(kept)]
    values = renamed.groupby(_CELL, sort=False)["value"]
    return Population(models, values.mean().where(values.count() == len(settings)).reset_index())


def _seed_name(member: Member) -> str:
    return f"{condition_of(member.architecture, member.plan.width)}-s{member.seed}"


def _has(member: Member, values: Mapping[str, object]) -> bool:
    return all(own is None or own == values[key] for key, own in member.factors.items())
