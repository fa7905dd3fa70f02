"""A link between representation and behaviour, put into words."""

from typing import Any

import pandas as pd

SIGNIFICANT = 0.05


def _p(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def in_numbers(link: "pd.Series[Any]") -> str:
    interval = (
        "" if pd.isna(link["low"]) else f"95% interval {link['low']:.2f} to {link['high']:.2f}, "
    )
    return f"ρ = {link['correlation']:.2f} ({interval}{_p(link['p_value'])})"


def strongest(family: pd.DataFrame) -> str:
    """The best of the links tried against one behaviour, judged with the others in mind."""
    tested = family.dropna(subset="correlation")
    if tested.empty:
        return ""
    best = tested.iloc[tested["correlation"].abs().to_numpy().argmax()]
    if len(tested) == 1:
        return f"{best['measure']} of {best['component']} gives {in_numbers(best)}."
    verdict = "still holds" if best["p_adjusted"] < SIGNIFICANT else "could be chance"
    judgement = f"Allowing for the number tried, it {verdict} ({_p(best['p_adjusted'])})."
    if len(tested) * best["p_least"] >= SIGNIFICANT:
        judgement = "With so many tried on so few models, no link could be told from chance."
    return (
        f"the strongest of {len(tested)} links tried is {best['measure']} of {best['component']}, "
        f"at {in_numbers(best)}. {judgement}"
    )
