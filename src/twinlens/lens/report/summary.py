"""All that is said of a comparison, in its summary, in the terminal and on its page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from operator import itemgetter
from statistics import fmean
from typing import Any

import pandas as pd

from twinlens.errors import counted, joined, listing
from twinlens.lens.components import LOGITS
from twinlens.lens.declarations import Declarations
from twinlens.lens.engine.scores import AVERAGED_MAP
from twinlens.lens.links import labelled
from twinlens.lens.report.digits import ROUNDING, decimals, number, percent
from twinlens.lens.report.matches import Cell, classified, side, with_interval
from twinlens.lens.roles.basis import NO_SHARED_BASIS
from twinlens.lens.roles.parting import READOUT, blame, increment

MOST_PAIRS = 6
SIGNIFICANT = 0.05
_FEW_DISAGREEMENTS = 50


def subjects_of(cells: pd.DataFrame) -> list[str]:
    return list(pd.unique(cells[["model_a", "model_b"]].to_numpy().ravel()))


def compared(cells: pd.DataFrame, origins: Mapping[str, str], texts: int) -> str:
    """What was compared, and on what."""
    subjects, rows = subjects_of(cells), cells.groupby("split", sort=False)["rows"].max()
    named = [f"{name} ({origins[name]})" if origins.get(name) else name for name in subjects]
    who = joined(named) if len(subjects) <= 2 else listing(subjects)
    given = counted(texts, "text") if texts else "the same inputs"
    inputs = f"{counted(rows.iloc[0], 'row')} from {given}"
    if len(rows) > 1:
        sets = listing(f"{name} ({counted(count, 'row')})" for name, count in rows.items())
        inputs = f"{len(rows)} sets of inputs: {sets}"
    return f"A comparison of {who}, on {inputs}."


def headline(cells: pd.DataFrame) -> str:
    """Classified scores in one line: by the first measure of layers, and the first of outputs."""
    points = cells[cells["on_curve"]].dropna(subset="value")
    layers = points[points["component_a"] != LOGITS]
    outputs = points[points["component_a"] == LOGITS]
    clauses, subjects = [], subjects_of(cells)
    if len(layers):
        verb = "have" if len(subjects) == 1 else "have matching layers with"
        clauses.append(f"{verb} a similarity ({layers['measure'].iloc[0]}) of {_range(layers)}")
    if len(same := outputs[outputs["measure"] == "same_prediction"]):
        clauses.append(f"disagree on {_differing(same)} of predictions")
    elif len(outputs):
        measure = outputs["measure"].iloc[0]
        clauses.append(f"have outputs that score {_range(outputs)} by {measure}")
    who = {1: f"The layers of {subjects[0]}", 2: joined(subjects)}.get(
        len(subjects), f"Pairs of these {len(subjects)} subjects"
    )
    return f"{who} {', and '.join(clauses) or 'have no score'}"


def _score(cell: Cell) -> str:
    return number(cell["value"], cell["decimals"])


def _range(cells: pd.DataFrame) -> str:
    """Of the first measure's scores."""
    values = cells["value"][cells["measure"] == cells["measure"].iloc[0]]
    low, high = values.min(), values.max()
    scale = high - low if high - low > ROUNDING else high
    return " to ".join(dict.fromkeys(number(end, decimals(end, scale)) for end in (low, high)))


def _differing(agreement: pd.DataFrame) -> str:
    shares = 1 - agreement["value"]
    return " to ".join(dict.fromkeys(map(percent, (shares.min(), shares.max()))))


def findings(
    table: pd.DataFrame,
    parting: pd.DataFrame,
    links: pd.DataFrame,
    ceilings: pd.DataFrame,
    measures: Declarations,
) -> list[str]:
    """A short paragraph for each set of inputs, then one on each correlation with behaviour."""
    paragraphs, scores = [], labelled(table)
    unsaid = [name for name, declared in measures.items() if not declared.get("in_summary", True)]
    scores = scores[~scores["measure"].isin(unsaid)]
    for split, own in scores.groupby("split", sort=False):
        cells = classified(own, measures)
        outputs = cells["component_a"] == LOGITS
        sentences = [
            *_representations(cells[cells["on_curve"] & ~outputs]),
            *_averaged_maps(own),
            *_unpatched(own),
            *_against_chance(own[own["component_a"] != LOGITS]),
            *_ceilings(ceilings[ceilings["split"] == split]),
            *_behaviour(cells[outputs]),
            *dict.fromkeys(_attributions(parting[parting["split"] == split])),  # each caveat once
        ]
        if sentences:
            paragraphs.append((f"On {split!s}: " if split else "") + " ".join(sentences))
    paragraphs += _correlations(links)
    return paragraphs or [f"No score is defined: {table['note'].iloc[0]}."]


def _representations(points: pd.DataFrame) -> Iterator[str]:
    """The first measure in full, and a sentence on each of the others."""
    for place, (_, own) in enumerate(points.groupby("measure", sort=False)):
        yield from islice(similarity_sentences(own.to_dict("records")), 1 if place else None)


def similarity_sentences(points: Sequence[Cell]) -> Iterator[str]:
    """What one measure's curves show on one set of inputs. The first sentence can stand alone."""
    by = f"By {points[0]['measure']}"
    curves: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for point in points:
        if not pd.isna(point["value"]):
            curves[point["model_a"], point["model_b"]].append(point)
    if not curves:
        yield f"{by}, no score is defined: {points[0]['note']}."
    elif len({frozenset(pair) for pair in curves}) > 1:
        yield from _of_many_pairs(by, list(curves.values()))
    else:
        for (a, b), curve in curves.items():
            direction = f" from {a} to {b}" if len(curves) > 1 else ""
            yield from _of_one_curve(by + direction, curve)


def _extremes(points: Sequence[Cell]) -> tuple[Cell, Cell]:
    return min(points, key=itemgetter("similarity")), max(points, key=itemgetter("similarity"))


def _at(point: Cell) -> str:
    layers = " against ".join(dict.fromkeys([point["component_a"], point["component_b"]]))
    return f"{layers} ({_score(point)})"


def _baseline(cell: Cell) -> str:
    return (
        "" if pd.isna(cell["floor"]) else f", against a shuffled baseline of {cell['floor']:z.3f}"
    )


def _of_one_curve(by: str, curve: Sequence[Cell]) -> Iterator[str]:
    least, most = _extremes(curve)
    a, b = least["model_a"], least["model_b"]
    who = f"the layers of {a}" if a == b else f"{a} and {b}"
    if len(curve) == 1:
        layers = f"{side(least, 'a')} and {side(least, 'b')}"
        yield f"{by}, {layers} score {_score(least)}{_baseline(least)}."
        return
    how = ", with each layer against its best match" if least["best_for"] else ""
    if most["similarity"] - least["similarity"] < ROUNDING:
        yield f"{by}, {who} score {_score(least)} at every layer{how}."
        return
    if how and a != b:
        other = a if least["best_for"] == b else b
        who = f"{least['best_for']} is least like {other}"
        low, high = (f"{point['layer']} ({_score(point)})" for point in (least, most))
    else:
        who, low, high = f"{who} are least alike", _at(least), _at(most)
    yield f"{by}, {who} at {low} and most at {high}{how}."
    yield from _steepest_fall({point["layer"]: point["similarity"] for point in curve})


def _of_many_pairs(by: str, curves: Sequence[Sequence[Cell]]) -> Iterator[str]:
    points = [point for curve in curves for point in curve]
    least, most = _extremes(points)
    if (spread := most["similarity"] - least["similarity"]) < ROUNDING:
        yield f"{by}, every pair scores {_score(least)}."
        return
    low, high = (
        f"{point['model_a']} and {point['model_b']} at "
        + _at({**point, "decimals": decimals(point["value"], spread)})
        for point in (least, most)
    )
    yield f"{by}, the least alike are {low}, and the most alike are {high}."
    if len({tuple(point["layer"] for point in curve) for curve in curves}) == 1:
        layers = zip(*curves, strict=True)
        means = {own[0]["layer"]: fmean(point["similarity"] for point in own) for own in layers}
        if len(means) > 1:
            yield f"On average, pairs are least alike at {min(means, key=means.__getitem__)}."
            yield from _steepest_fall(means)


def _steepest_fall(curve: dict[str, float]) -> Iterator[str]:
    """With only two layers, their scores have said it already."""
    falls = {(early, late): curve[early] - curve[late] for early, late in pairwise(curve)}
    (early, late), fall = max(falls.items(), key=lambda each: each[1])
    if len(falls) > 1 and fall > ROUNDING:
        size = number(fall, decimals(0, fall))
        yield f"Similarity falls fastest from {early} to {late}, by {size}."


def _averaged_maps(cells: pd.DataFrame) -> Iterator[str]:
    if AVERAGED_MAP in cells and cells[AVERAGED_MAP].any():
        yield (
            "Feature maps were averaged over their positions, which ignores where a feature lies "
            "and can reverse a conclusion. To keep the positions, use pool='flatten'."
        )


def _unpatched(cells: pd.DataFrame) -> Iterator[str]:
    """If every cell of the measure is empty, `similarity_sentences` gives the reason."""
    for measure, own in cells.groupby("measure", sort=False):
        if (empty := (own["note"].eq(NO_SHARED_BASIS)).sum()) and own["value"].count():
            yield f"By {measure!s}, {empty} of {len(own)} scores are left empty: {NO_SHARED_BASIS}."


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
            "Allowing for the number of layers tried, the best score is more than chance for "
            f"{(least <= SIGNIFICANT).sum()} of the {len(least)} pairs of subjects."
        )
    elif len(least):
        best = own.sort_values(["p_adjusted", "calibrated"], ascending=[True, False]).iloc[0]
        a, b = (side(best.to_dict(), which) for which in "ab")
        verdict = "is more than chance" if best["p_adjusted"] <= SIGNIFICANT else "could be chance"
        which = "That score"
        if len(own) > 1:
            which = f"Allowing for all {len(own):,} tried, the best score, of {a} with {b},"
        yield f"{which} {verdict} ({p_value_text(best['p_adjusted'])})."


def _ceilings(ceilings: pd.DataFrame) -> Iterator[str]:
    for _, each in labelled(ceilings).head(MOST_PAIRS).iterrows():
        yield (
            f"If the {each['tables']} tables of {each['model']} measure the same thing, their "
            f"noise ceiling for {each['measure']} is {each['lower']:z.3f} to {each['upper']:z.3f}."
        )


def _behaviour(outputs: pd.DataFrame) -> Iterator[str]:
    for measure, cells in outputs.groupby("measure", sort=False):
        if cells["value"].count() <= 2:
            yield from map(_of_one_pair, cells.head(MOST_PAIRS).to_dict("records"))
        elif measure == "same_prediction":
            yield f"Pairs of subjects disagree on {_differing(cells)} of predictions."
        else:
            yield f"By {measure!s}, their outputs score {_range(cells)}."


def _of_one_pair(cell: Cell) -> str:
    pair = f"{cell['model_a']} and {cell['model_b']}"
    if pd.isna(cell["value"]):
        return f"There is no {cell['measure']} between {pair}: {cell['note']}."
    if cell["measure"] == "same_prediction":
        share, low, high = (percent(1 - cell[name]) for name in ("value", "high", "low"))
        interval = "" if pd.isna(cell["low"]) else f" (95% interval {low} to {high})"
        return f"The predictions of {pair} differ in {share} of {cell['rows']:,} cases{interval}."
    score = with_interval(cell) + _baseline(cell)
    return f"By {cell['measure']}, the outputs of {pair} score {score}."


def _attributions(parting: pd.DataFrame) -> Iterator[str]:
    """For each pair, the layer to which patching or stitching attributes most disagreements."""
    groups = parting.groupby(["measure", "model_a", "model_b"], sort=False)
    for (measure, a, b), stitches in list(groups)[:MOST_PAIRS]:
        method = str(measure).partition(":")[0]
        stream = _along_the_stream(stitches)
        shares = blame(stream)
        if shares.empty:
            continue
        disagreements = stream["disagreements"].max()
        cumulative = stream[stream["kind"] == "total"]
        layer, share = shares.index[0], shares.iloc[0]
        where, step = f"at {layer}", increment(stream, layer)
        if len(cumulative) and 1 - cumulative["share"].iloc[-1] > share + 1e-9:
            last = cumulative.iloc[-1]
            where, share, step = f"after {last['component_b']}", 1 - last["share"], None
        elif layer in set(cumulative["component_b"][:1]):
            where = f"at or before {layer}"
        yield (
            f"{method.capitalize()} {a} into {b} shows that they diverge most {where}, which "
            f"accounts for {share:.0%} of their {counted(disagreements, 'disagreement')}."
        )
        if step:
            earlier, before, after = step
            yield (
                f"That share is an increment: putting in {earlier} of {a} resolves {before:.0%} "
                f"of them, and putting in {layer} resolves {after:.0%}."
            )
        if layer == READOUT and method == "stitching":
            yield "That includes any earlier difference that an affine map undoes."
        if disagreements < _FEW_DISAGREEMENTS:
            yield (
                "That is too few disagreements to rely on: add inputs, or raise the measure's "
                "option examples."
            )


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


def _correlations(links: pd.DataFrame) -> Iterator[str]:
    families = leading_links(links).groupby(["split", "behaviour_split", "behaviour"], sort=False)
    for (split, other, behaviour), family in families:
        sets = f" on {other} from similarity on {split}" if split != other else ""
        held = family["held_fixed"].iloc[0]
        given = f", with {held} held fixed" if held else ""
        yield f"For predicting {behaviour}{sets}{given}, {strongest(family)}"


def p_value_text(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def in_numbers(link: "pd.Series[Any]") -> str:
    interval = (
        "" if pd.isna(link["low"]) else f"95% interval {link['low']:.2f} to {link['high']:.2f}, "
    )
    return f"ρ = {link['correlation']:.2f} ({interval}{p_value_text(link['p_value'])})"


def adjusted(link: "pd.Series[Any]") -> str:
    verdict = "still holds" if link["p_adjusted"] < SIGNIFICANT else "could be chance"
    return f"Allowing for the number of tests, the correlation {verdict}"


def strongest(tested: pd.DataFrame) -> str:
    """The strongest of the correlations with one behaviour, judged with the others in mind."""
    best = tested.iloc[tested["correlation"].abs().to_numpy().argmax()]
    name = f"{best['measure']} at {best['component']}"
    if len(tested) == 1:
        return f"a Mantel test of {name} gives a correlation of {in_numbers(best)}."
    judgement = f"{adjusted(best)} ({p_value_text(best['p_adjusted'])})."
    if len(tested) * best["p_least"] >= SIGNIFICANT:
        judgement = "With so many tests on so few models, no correlation could be told from chance."
    return (
        f"the strongest correlation in {len(tested)} Mantel tests is that of {name}, "
        f"{in_numbers(best)}. {judgement}"
    )
