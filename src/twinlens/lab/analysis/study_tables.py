"""A study's tables, in the shapes that its figures and findings share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from twinlens.lab.analysis.breakdown import papers_head
from twinlens.lab.study.conditions import in_words, short_labels, swept, varying
from twinlens.lab.study.study_file import stored_config
from twinlens.lab.tasks.outline import Outline
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations
from twinlens.lens.links import labelled
from twinlens.lens.measures.registry import kind_of

LEARNED = 0.95
"""A model has learned the task if it ends at this accuracy or more on `Outline.learned_on`."""


def _at_the_end(similarity: pd.DataFrame, steps: Mapping[Any, int]) -> "pd.Series[bool]":
    a, b = (similarity[f"step_{side}"] == similarity[f"model_{side}"].map(steps) for side in "ab")
    return a & b


def last_step(similarity: pd.DataFrame, steps: Mapping[Any, int]) -> pd.DataFrame:
    """The scores between finished models, given the steps that each trains for."""
    return similarity[_at_the_end(similarity, steps)]


def final_accuracy(accuracy: pd.DataFrame, models: pd.DataFrame) -> pd.DataFrame:
    """Models × splits, for the models that have reached their last step."""
    steps = accuracy["model"].map(models.set_index("model")["steps"])
    ended = accuracy[accuracy["step"] == steps]
    table = ended.pivot(index="model", columns="split", values="accuracy")
    return table.reindex(index=ended["model"].unique(), columns=accuracy["split"].unique())


def learned(accuracy: pd.DataFrame, models: pd.DataFrame, outline: Outline) -> list[str]:
    final = final_accuracy(accuracy, models)
    return list(final.index[final[outline.learned_on] >= LEARNED])


@dataclass(frozen=True)
class StudyTables:
    tables: Mapping[str, pd.DataFrame]
    measures: Declarations
    outline: Outline
    facts: Mapping[str, Any] = field(default_factory=lambda: {"only_ranked": []})
    """The run's manifest, which holds whatever its task recorded about the splits."""

    @staticmethod
    def of(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> "StudyTables":
        return StudyTables(tables, manifest["measures"], stored_config(manifest).outline, manifest)

    @property
    def only_ranked(self) -> Collection[str]:
        """Measures that were taken for the leaderboard alone."""
        return list(self.facts["only_ranked"])

    @property
    def splits(self) -> list[str]:
        return list(self.outline.splits)

    def __getitem__(self, name: str) -> pd.DataFrame:
        """A table that is absent is an empty one."""
        return self.tables.get(name, pd.DataFrame())

    @cached_property
    def models(self) -> pd.DataFrame:
        """By name. Each `condition` is in the short form that figures and sentences use."""
        models = self["models"].set_index("model")
        return models.assign(condition=short_labels(models, self.varying))

    @cached_property
    def varying(self) -> list[str]:
        """The columns of `models` that tell its conditions apart."""
        return varying(self["models"])

    @property
    def by_width(self) -> bool:
        return self.varying == ["width"]

    @property
    def ordered(self) -> bool:
        """Whether the conditions are the values of one number."""
        first, *others = self.varying
        return not others and self["models"][first].dtype.kind in "iuf"

    @property
    def condition_title(self) -> str:
        if self.varying == ["architecture", "width"]:
            return "Architecture"
        return "Width" if self.by_width else self.held

    @property
    def held(self) -> str:
        """What a link holds fixed."""
        return in_words(self["models"])

    @property
    def linked(self) -> str:
        """What a link counts. In a sweep, a seed's models are taken together."""
        return "seeds" if swept(self["models"]) else "models"

    def named(self, condition: str) -> str:
        """A condition in words that stand alone: `width 32`, and not `32`."""
        return f"{self.held} {condition}" if len(self.varying) == 1 else condition

    @cached_property
    def parting(self) -> pd.DataFrame:
        if self["parting"].empty:
            return pd.DataFrame()
        table = self["parting"]
        return table.assign(condition=table["model_a"].map(self.models["condition"]))

    @cached_property
    def conditions(self) -> list[str]:
        models = (
            self.models.sort_values(self.varying[0], kind="stable") if self.ordered else self.models
        )
        return list(models["condition"].unique())

    def with_condition(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(condition=table["model"].map(self.models["condition"]))

    @property
    def steps(self) -> int:
        return int(self.models["steps"].max())

    @cached_property
    def final(self) -> pd.DataFrame:
        if self["accuracy"].empty:
            return pd.DataFrame()
        return final_accuracy(self["accuracy"], self["models"])

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Every pair's scores on like-named components, averaged over both orders."""
        if self["similarity"].empty:
            return pd.DataFrame()
        table = labelled(self["similarity"].query("component_a == component_b"))
        table = table[~table["measure"].isin(self.only_ranked)]
        order = pd.Series(range(len(self.models)), self.models.index)
        a, b = table["model_a"], table["model_b"]
        forward = a.map(order) < b.map(order)
        table = table.assign(
            model_a=a.where(forward, b),
            model_b=b.where(forward, a),
            step=table[["step_a", "step_b"]].max(axis=1),
            last=_at_the_end(table, self.models["steps"].to_dict()),
            component=table["component_a"],
        )
        keys = ["model_a", "model_b", "step", "last", "split", "component", "measure"]
        return table.groupby(keys, sort=False)[["value", "floor"]].mean().reset_index()

    @cached_property
    def last_pairs(self) -> pd.DataFrame:
        """`scores` at the last step, with the `low` and `high` of each one that has an interval.

        For a measure that is not symmetric, those are averaged over both orders as its value is.
        """
        if self.scores.empty or not self.scores["last"].any():
            return pd.DataFrame()
        table = last_step(self["similarity"], self.models["steps"].to_dict())
        table = labelled(table.query("component_a == component_b"))
        table = table.assign(component=table["component_a"])
        turned = table.rename(columns={"model_a": "model_b", "model_b": "model_a"})
        keys = ["model_a", "model_b", "split", "component", "measure"]
        both = pd.concat([table, turned]).reindex(columns=[*keys, "low", "high"])
        ends = both.astype({"low": float, "high": float}).groupby(keys).mean()
        return self.scores[self.scores["last"]].dropna(subset="value").join(ends, on=keys)

    @cached_property
    def seed_pairs(self) -> pd.DataFrame:
        """Those of `last_pairs` that differ only in seed, with their condition."""
        if self.last_pairs.empty:
            return pd.DataFrame()
        a, b = (self.last_pairs[f"model_{side}"].map(self.models["condition"]) for side in "ab")
        return self.last_pairs.assign(condition=a)[a == b]

    @cached_property
    def has_learned(self) -> "pd.Series[bool]":
        """For each model that was trained to its last step, and could be scored."""
        if self.final.empty:
            return pd.Series(dtype=bool)
        trained = self.final[self.models["steps"][self.final.index] > 0]
        return trained[self.outline.learned_on].dropna() >= LEARNED

    @cached_property
    def points(self) -> pd.DataFrame:
        """Each model's mean score against the other seeds of its condition."""
        if self.scores.empty:
            return pd.DataFrame()
        condition = self.models["condition"]
        pairs = self.scores[
            self.scores["model_a"].map(condition) == self.scores["model_b"].map(condition)
        ]
        both = pd.concat([pairs.assign(model=pairs[side]) for side in ("model_a", "model_b")])
        keys = ["model", "step", "last", "split", "component", "measure"]
        points = both.groupby(keys, sort=False)[["value", "floor"]].mean().reset_index()
        return self.with_condition(points.dropna(subset="value"))

    @cached_property
    def components(self) -> list[str]:
        """In forward order."""
        found = self.scores["component"].unique() if len(self.scores) else []
        return [name for name in found if name != LOGITS and not name.endswith("attention")]

    @cached_property
    def focus(self) -> list[str]:
        """Layer 2's keys and queries, as in the paper; `final` first if some models have none."""
        if not self.components:
            return []
        head = papers_head(self.components)
        having = self.scores[self.scores["component"].isin(head)]
        everyone = {*self.scores["model_a"], *self.scores["model_b"]}
        if {*having["model_a"], *having["model_b"]} == everyone:
            return head
        return ["final" if "final" in self.components else self.components[-1], *head[:1]]

    def leading(self, *, earlier: bool = False) -> tuple[str, str]:
        """The measures of representation and of behaviour that the report leads with.

        They are the paper's, if those were taken at the last step, or at the `earlier` ones.
        """
        if self.scores.empty:
            return "", ""
        between = (self.scores["step"] > 0) & ~self.scores["last"]
        when = between if earlier and between.any() else self.scores["last"]
        taken = list(self.scores[when]["measure"].unique())
        inside, outside = (
            [name for name in taken if kind_of(self.measures, name).behavioural == outputs]
            for outputs in (False, True)
        )
        return (
            "cka" if "cka" in inside else next(iter(inside), ""),
            "same_prediction" if "same_prediction" in outside else next(iter(outside), ""),
        )

    @cached_property
    def inside(self) -> str:
        return self.leading()[0]

    @cached_property
    def outside(self) -> str:
        return self.leading()[1]
