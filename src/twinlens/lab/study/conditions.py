"""A model's condition: all that it shares with its other seeds. Everything groups by it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a training worker needs only the name
    import pandas as pd


def condition_of(architecture: str, width: int) -> str:
    return f"{architecture}-w{width}"


def with_conditions(models: pd.DataFrame) -> pd.DataFrame:
    """The table of models with that column, which one saved without it gains here."""
    return models.assign(condition=list(map(condition_of, models["architecture"], models["width"])))


def varies_only_in_width(models: pd.DataFrame) -> bool:
    return bool(models["architecture"].nunique() == 1)


def factors(models: pd.DataFrame) -> str:
    """What tells these models' conditions apart, in words."""
    return "width" if varies_only_in_width(models) else "architecture and width"


def short_labels(models: pd.DataFrame) -> pd.Series[str]:
    """Each model's condition as a figure names it: without what all of them share."""
    width = models["width"].astype(str)
    if varies_only_in_width(models):
        return width
    one_width = models.groupby("architecture")["width"].transform("nunique") == 1
    return models["architecture"].where(one_width, models["architecture"] + " " + width)
