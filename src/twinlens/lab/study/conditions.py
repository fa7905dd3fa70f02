"""A model's condition: all that it shares with its other seeds. Everything groups by it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from twinlens.errors import joined

if TYPE_CHECKING:  # a training worker needs only the name
    import pandas as pd


def short_name(factor: str) -> str:
    return factor.rpartition(".")[2]


def as_text(value: Any) -> str:
    """A setting's value as a study file would give it, whatever type a table read it as."""
    return str(value).removesuffix(".0").lower()


def condition_of(architecture: str, width: int, unusual: Mapping[str, Any] | None = None) -> str:
    """A swept value is named only where it differs from the study's own setting. So a finished
    study's models keep their names when it gains a sweep."""
    values = (f"{short_name(key)}_{as_text(value)}" for key, value in (unusual or {}).items())
    return "-".join([f"{architecture}-w{width}", *values])


def levels(models: pd.DataFrame, factor: str) -> pd.Series[str]:
    """Each model's value as text, which is empty where the factor does not apply."""
    return models[factor].map(as_text, na_action="ignore").fillna("").astype(str)


def swept(models: pd.DataFrame) -> list[str]:
    """The columns of the swept settings that differ between these models."""
    return [name for name in models.columns if "." in name and levels(models, name).nunique() > 1]


def varying(models: pd.DataFrame) -> list[str]:
    """The columns that tell these models' conditions apart; `width` if there is one condition."""
    columns = ["architecture", "width"] if models["architecture"].nunique() > 1 else ["width"]
    if factors := swept(models):
        return [name for name in columns if models[name].nunique() > 1] + factors
    return columns


def in_words(models: pd.DataFrame) -> str:
    return joined(map(short_name, varying(models)))


def short_labels(models: pd.DataFrame, columns: list[str]) -> pd.Series[str]:
    """Each model's values in these columns, as a figure names them."""
    if len(columns) == 1:
        return levels(models, columns[0])
    labels = models["architecture"].map(lambda _: "")
    if "architecture" in columns:
        one_width = models.groupby("architecture")["width"].transform("nunique") == 1
        labels = models["architecture"].where(
            one_width, models["architecture"] + " " + levels(models, "width")
        )
    elif "width" in columns:
        labels = "width " + levels(models, "width")
    for factor in (name for name in columns if "." in name):
        values = levels(models, factor)
        labels = labels.where(values == "", labels + f", {short_name(factor)} " + values)
    return labels.str.removeprefix(", ")
