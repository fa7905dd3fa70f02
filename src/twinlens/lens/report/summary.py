"""A comparison in brief: which layers match, whether the subjects behave alike, and the link."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from twinlens.errors import counted
from twinlens.lens.declarations import Declarations, is_distance
from twinlens.lens.links import labelled
from twinlens.lens.roles.parting import READOUT, blame
from twinlens.lens.subjects import LOGITS

MOST_PAIRS = 6
_FEW_DISAGREEMENTS = 50


def with_interval(cell: "pd.Series[Any]") -> str:
    if pd.isna(cell["value"]):
        return f"undefined ({cell['note']})"
    interval = "" if pd.isna(cell["low"]) else f" ({cell['low']:z.3f} to {cell['high']:z.3f})"
    return f"{cell['value']:z.4f}{interval}"


def findings(
    table: pd.DataFrame,
    parting: pd.DataFrame,
    links: pd.DataFrame,
    ceilings: pd.DataFrame,
    measures: Declarations,
) -> list[str]:
    """A short paragraph for each set of inputs, then one for each link between them."""
    paragraphs = []
    for split, cells in labelled(table).groupby("split", sort=False):
        outputs = cells["component_a"] == LOGITS
        sentences = [
            *_likeness(cells[~outputs], measures),
            *_against_chance(cells[~outputs]),
            *_ceilings(ceilings[ceilings["split"] == split]),
            *_behaviour(cells[outputs]),
            *_partings(parting[parting["split"] == split]),
        ]
        if sentences:
            paragraphs.append((f"On {split!s}: " if split else "") + " ".join(sentences))
    return [*paragraphs, *_links(links)] or [f"No score is defined: {table['note'].iloc[0]}."]


def _likeness(cells: pd.DataFrame, measures: Declarations) -> Iterator[str]:
    """By the first measure that has a score, and by matching layers if there are such."""
    same_name = cells["component_a"] == cells["component_b"]
    itself = same_name & (cells["model_a"] == cells["model_b"])
    if (scored := cells[~itself].dropna(subset="value")).empty:
        return
    measure = scored["measure"].iloc[0]
    own, scored = (each[each["measure"] == measure] for each in (cells, scored))
    names = [set(own[f"component_{side}"]) for side in "ab"]
    matching = scored[scored["component_a"] == scored["component_b"]]
    one_architecture = names[0] == names[1] and len(matching) > 0
    ranked = (matching if one_architecture else scored).sort_values(
        "value", ascending=is_distance(measures, measure), kind="stable"
    )
    best, worst = ranked.iloc[0], ranked.iloc[-1]
    subjects = list(dict.fromkeys([*own["model_a"], *own["model_b"]]))
    a, b = (f"{best[f'model_{side}']}/{best[f'component_{side}']}" for side in "ab")
    floor = "" if pd.isna(best["floor"]) else f" ({best['floor']:z.3f} with rows shuffled)"
    if len(ranked) == 1 or (len(subjects) == 2 and len(names[0] | names[1]) == 1):
        yield f"By {measure}, {a} and {b} score {best['value']:z.3f}{floor}."
    elif one_architecture and len(subjects) == 2:
        yield (
            f"Layer by layer, {subjects[0]} and {subjects[1]} are most alike at "
            f"{best['component_a']} ({measure} {best['value']:z.3f}) and least at "
            f"{worst['component_a']} ({worst['value']:z.3f})."
        )
    elif one_architecture:
        yield (
            f"Over all the pairs, matching layers have a {measure} from "
            f"{ranked['value'].min():z.3f} to {ranked['value'].max():z.3f}."
        )
    else:
        yield (
            f"By {measure}, the most alike layers are {a} and {b}, at {best['value']:z.3f}{floor}; "
            f"the least alike score {worst['value']:z.3f}."
        )


def _against_chance(cells: pd.DataFrame) -> Iterator[str]:
    tested = cells.dropna(subset="p_adjusted") if "p_adjusted" in cells else cells[:0]
    if tested.empty:
        return
    own = tested[tested["measure"] == tested["measure"].iloc[0]]
    own = own[(own["model_a"] != own["model_b"]) | (own["component_a"] != own["component_b"])]
    pairs = [frozenset(pair) for pair in zip(own["model_a"], own["model_b"], strict=True)]
    least = own["p_adjusted"].groupby(pd.factorize(pd.Series(pairs))[0]).min()
    if len(least) > 1:
        yield (
            f"Allowing for the layers tried, the best score is more than chance for "
            f"{(least <= SIGNIFICANT).sum()} of the {len(least)} pairs of subjects."
        )
    elif len(least):
        best = own.sort_values(["p_adjusted", "calibrated"], ascending=[True, False]).iloc[0]
        a, b = (f"{best[f'model_{side}']}/{best[f'component_{side}']}" for side in "ab")
        verdict = "is more than chance" if best["p_adjusted"] <= SIGNIFICANT else "could be chance"
        which = f"Allowing for all {len(own):,} tried, the best score, of {a} with {b},"
        yield f"{which if len(own) > 1 else 'That'} {verdict} ({_p(best['p_adjusted'])})."


def _ceilings(ceilings: pd.DataFrame) -> Iterator[str]:
    for _, each in labelled(ceilings).head(MOST_PAIRS).iterrows():
        yield (
            f"If the {each['tables']} tables of {each['model']} measure one thing, their noise "
            f"ceiling for {each['measure']} is {each['lower']:z.3f} to {each['upper']:z.3f}."
        )


def _behaviour(outputs: pd.DataFrame) -> Iterator[str]:
    for measure, cells in outputs.groupby("measure", sort=False):
        values, agreement = cells["value"].dropna(), measure == "same_prediction"
        if len(values) > 2 and agreement:
            least, most = 1 - values.max(), 1 - values.min()
            yield f"A pair's answers differ on {least:.1%} to {most:.1%} of predictions."
        elif len(values) > 2:
            yield f"In behaviour, {measure!s} runs from {values.min():z.3f} to {values.max():z.3f}."
        else:
            for _, cell in cells.head(MOST_PAIRS).iterrows():
                yield _of_one_pair(cell, agreement=agreement)


def _of_one_pair(cell: "pd.Series[Any]", *, agreement: bool) -> str:
    pair = f"{cell['model_a']} and {cell['model_b']}"
    if pd.isna(cell["value"]):
        return f"There is no {cell['measure']} between {pair}: {cell['note']}."
    if agreement:
        interval = f" (95% interval {1 - cell['high']:.1%} to {1 - cell['low']:.1%})"
        return (
            f"The answers of {pair} differ on {1 - cell['value']:.1%} of {cell['rows']:,} "
            f"predictions{'' if pd.isna(cell['low']) else interval}."
        )
    floor = "" if pd.isna(cell["floor"]) else f"; with rows shuffled it is {cell['floor']:z.3f}"
    return f"In behaviour, {cell['measure']} between {pair} is {with_interval(cell)}{floor}."


def _partings(parting: pd.DataFrame) -> Iterator[str]:
    groups = parting.groupby(["measure", "model_a", "model_b"], sort=False)
    for (measure, a, b), stitches in list(groups)[:MOST_PAIRS]:
        name, own = str(measure).partition(":")[0], _along_the_stream(stitches)
        if (shares := blame(own)).empty:
            continue
        count, totals = own["disagreements"].max(), own[own["kind"] == "total"]
        where, share = f"at {shares.index[0]}", shares.iloc[0]
        if len(totals) and 1 - totals["share"].iloc[-1] > share + 1e-9:
            where, share = f"after {totals['component_b'].iloc[-1]}", 1 - totals["share"].iloc[-1]
        elif shares.index[0] in set(totals["component_b"][:1]):
            where = f"at or before {shares.index[0]}"
        yield (
            f"{name.capitalize()} {a} into {b}, they part ways most {where}, which accounts for "
            f"{share:.0%} of their {counted(count, 'disagreement')}."
        )
        if shares.index[0] == READOUT and name == "stitching":
            yield "That includes any earlier difference that an affine map undoes."
        if count < _FEW_DISAGREEMENTS:
            yield "So few settle nothing: add inputs, or raise examples."


def _along_the_stream(stitches: pd.DataFrame) -> pd.DataFrame:
    """One stitch into each layer, and only the running totals if there are several."""
    if stitches["component_b"].duplicated().any():
        stitches = stitches[stitches["component_a"] == stitches["component_b"]]
    totals = stitches["kind"] == "total"
    return stitches[totals | (stitches["component_b"] == READOUT)] if totals.sum() > 1 else stitches


def leading_links(links: pd.DataFrame) -> pd.DataFrame:
    """From the first set of inputs to each of the others, if there are others."""
    tested = links.dropna(subset="correlation")
    first = tested[tested["split"].isin(links["split"].head(1))]
    across = first[first["split"] != first["behaviour_split"]]
    return across if len(across) else first


def _links(links: pd.DataFrame) -> Iterator[str]:
    families = leading_links(links).groupby(["split", "behaviour_split", "behaviour"], sort=False)
    for (split, other, behaviour), family in families:
        sets = f" on {other} from {split} alone" if split != other else ""
        yield f"As a predictor of {behaviour}{sets}, {strongest(family)}"


SIGNIFICANT = 0.05


def _p(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def in_numbers(link: "pd.Series[Any]") -> str:
    interval = (
        "" if pd.isna(link["low"]) else f"95% interval {link['low']:.2f} to {link['high']:.2f}, "
    )
    return f"ρ = {link['correlation']:.2f} ({interval}{_p(link['p_value'])})"


def adjusted(link: "pd.Series[Any]") -> str:
    verdict = "still holds" if link["p_adjusted"] < SIGNIFICANT else "could be chance"
    return f"Allowing for the number tried, it {verdict}"


def strongest(tested: pd.DataFrame) -> str:
    """The best of the links tried against one behaviour, judged with the others in mind."""
    best = tested.iloc[tested["correlation"].abs().to_numpy().argmax()]
    if len(tested) == 1:
        return f"{best['measure']} of {best['component']} gives {in_numbers(best)}."
    judgement = f"{adjusted(best)} ({_p(best['p_adjusted'])})."
    if len(tested) * best["p_least"] >= SIGNIFICANT:
        judgement = "With so many tried on so few models, no link could be told from chance."
    return (
        f"the strongest of {len(tested)} links tried is {best['measure']} of {best['component']}, "
        f"at {in_numbers(best)}. {judgement}"
    )
