"""A check's scores for each example, and the paired test of the predictions that changed."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy

from twinlens.lens.cell_notes import Note
from twinlens.lens.check.retrieval import Corpus
from twinlens.lens.engine.collected_kind import Collected, or_nan
from twinlens.lens.engine.disagreements import KEPT, disagreements
from twinlens.lens.engine.means import RowMeans, Terms, finished, terms_in_order
from twinlens.lens.engine.outputs import OUTPUTS
from twinlens.lens.engine.scores import Outcome, Record, Score
from twinlens.lens.requests import Request
from twinlens.lens.row_index import Inputs
from twinlens.lens.subjects import Opened

FINITE = "finite"
"""The column that is 0 where the candidate gives NaN or infinity, if it ever does."""
_MOST_NATS = 700
FIRST_COLUMNS = ["split", "rows", "kl_divergence", "same_prediction"]
ACCURACY_COLUMNS = ["split", "model", "accuracy", "low", "high", "rows"]


def terms_of(request: Request, collected: Collected) -> Terms:
    if request.kind.behavioural:
        return OUTPUTS.terms((request, 0), collected.outputs)
    return terms_in_order((request, 0), collected.layers)


def by_example(requests: Sequence[Request], outcome: Outcome, inputs: Inputs) -> pd.DataFrame:
    """Each measure on the rows of one example alone."""
    collected, columns = outcome.collected, {}
    if outcome.not_finite:
        broken = np.concatenate(list(outcome.not_finite.values()))
        sound = (each.rows.example_numbers for each in (collected.layers, collected.outputs))
        every = np.unique(np.concatenate([broken, *sound]))
        columns[FINITE] = pd.Series(1.0 * ~np.isin(every, broken), every)
    for request in requests:
        measure, parts = request.choice.measure, terms_of(request, collected)
        terms = pd.concat(pd.DataFrame(x, rows.example_numbers, dtype=float) for rows, x in parts)
        means = terms.groupby(level=0).mean()
        values = (
            [or_nan(finished, measure, x) for x in means.to_numpy()] if measure.finish else means[0]
        )
        columns[request.choice.label] = pd.Series(values, means.index)
    table = pd.DataFrame(columns).reindex(range(len(inputs.texts)) if inputs.texts else None)
    table.insert(0, "text", [str(inputs.describe(number)) for number in table.index])
    return table.rename_axis("example").reset_index()


def first_predictions(requests: Sequence[Request], collected: Collected) -> list[Record]:
    """One row, with the scores of the predictions that were kept apart; or none."""
    if (outputs := collected.first_outputs) is None:
        return []
    scores = {
        request.choice.label: or_nan(
            RowMeans(request, OUTPUTS.terms((request, 0), outputs)).score, "whole"
        )
        for request in requests
        if request.choice.label in FIRST_COLUMNS
    }
    return [{"rows": len(outputs.rows), **scores}] if scores else []


def perplexities(requests: Sequence[Request], collected: Collected) -> list[float] | None:
    """The reference's and the candidate's, if they predict tokens."""
    for request in requests:
        if request.choice.label == "perplexity_ratio":
            terms = np.concatenate([x for _, x in terms_of(request, collected)])
            return list(map(float, np.exp(np.minimum(terms.mean(axis=0), _MOST_NATS))))
    return None


def accuracies(requests: Sequence[Request], collected: Collected) -> list[Record]:
    """A row for the reference and one for the candidate, if their predictions have labels."""
    request = next((x for x in requests if x.choice.label == "right_to_wrong"), None)
    if request is None:
        return []
    rows, found = collected.outputs.rows.labelled(), []
    for side in (request.a, request.b):
        right = collected.outputs.readers[side](rows.ids)[:, 0] == rows.labels
        score = Score(request, swapped=False, groups=rows.group_count)  # as for any share of these
        RowMeans(request, [(rows, right[:, None])]).fill(score)
        record = score.record(len(rows))
        own = {"model": side.subject, "accuracy": record["value"]}
        found.append(own | {name: record[name] for name in ("low", "high", "rows")})
    return found


def add_paired_test(outcome: Outcome) -> None:
    """Is a prediction as likely to go from right to wrong as from wrong to right?

    It is McNemar's exact test. Where a group's changes can add up to more than one, each group's
    net change counts once, by the normal approximation (Obuchowski 1998).
    """
    signs = {"right_to_wrong": 1.0, "wrong_to_right": -1.0}
    flips = [request for request in outcome.records if request.choice.label in signs]
    if len(flips) < 2 or not all(outcome.records[request][0]["rows"] for request in flips):
        return
    changes = pd.concat(
        pd.Series(signs[request.choice.label] * terms[:, 0], rows.groups)
        for request in flips
        for rows, terms in terms_of(request, outcome.collected)
    )
    net = changes.groupby(level=0).sum().to_numpy()
    if not len(net := net[net != 0]):
        p_value = 1.0
    elif np.ptp(np.abs(net)) == 0:
        p_value = scipy.stats.binomtest(int(np.sum(net > 0)), len(net)).pvalue
    else:
        p_value = float(2 * scipy.special.ndtr(-abs(net.sum()) / np.linalg.norm(net)))
    for request in flips:
        outcome.records[request][0]["p_value"] = p_value
        outcome.add_note(request, Note("own", text="the p-value is of the paired test"))


def without_repeats(examples: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    """Of `by_example`'s rows, only the first of each text or other input."""
    repeated = examples["text"].duplicated().to_numpy()
    if (identities := inputs.identities) is not None:
        repeated = repeated | pd.Series(identities[examples["example"]]).duplicated().to_numpy()
    return examples[~repeated]


def disagreements_among(
    examples: pd.DataFrame, request: Request, collected: Collected, opened: Opened
) -> list[Record]:
    """The widest disagreements, on these examples alone."""
    rows = collected.outputs.rows
    outputs = collected.outputs.on(rows[np.isin(rows.example_numbers, examples["example"])])
    return list(disagreements([(request.a, request.b)], outputs, opened))


def worst_queries(
    examples: pd.DataFrame, request: Request, collected: Collected, corpus: Corpus
) -> list[Record]:
    """As disagreements, in which a model's prediction is the document that it puts first."""
    overlap = request.choice.label
    worst = examples[examples[overlap] < 1].nsmallest(KEPT, overlap)
    found = []
    for number, text, share in worst[["example", "text", overlap]].itertuples(index=False):
        a, b = (collected.layers.on_host(x, np.array([number]))[0] for x in request.orders[0])
        found.append(
            {"model_a": request.a.subject, "model_b": request.b.subject, "example": number}
            | {"input": text, "differing": 1 - share, "position": 0}
            | {"prediction_a": corpus.best(0, a), "prediction_b": corpus.best(1, b)}
        )
    return found
