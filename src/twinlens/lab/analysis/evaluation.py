"""What is measured of each model alone: its accuracy, and a look inside its last checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy

from twinlens.lab.analysis import algorithm
from twinlens.lab.analysis.network import Network, as_inputs
from twinlens.lab.models.passes import SCORES
from twinlens.lab.tasks.dyck.accuracy import Accuracy
from twinlens.lab.tasks.dyck.language import CLOSERS, Sentences
from twinlens.lab.tasks.dyck.splits import EVALUATION, Split
from twinlens.lab.tasks.dyck.text import WORDS
from twinlens.lab.training.batches import loss_weights

Records = dict[str, list[dict[str, Any]]]
"""Rows for each of several tables."""

PROJECTED_SENTENCES, PROJECTED_POINTS = 200, 1200
_FAINT = 0.005  # an attention weight below this could not be seen, so it is not stored


def accuracy(network: Network, splits: Mapping[Split, Sentences], most: int | None) -> Records:
    records: Records = {"accuracy": [], "accuracy_by_depth": [], "accuracy_by_distance": []}
    for split in EVALUATION:
        sentences, counts, surprises = splits[split][:most], Accuracy(), np.zeros(2)
        for _, piece, packed in as_inputs(network, sentences).pieces():
            scores = network.activations(packed, [SCORES])[SCORES]
            counts.add(piece, scores[:, CLOSERS])
            surprises += _surprise(network, piece, scores)
        records["accuracy"].append(
            {
                "split": split,
                "accuracy": counts.overall,
                "hewitt": counts.hewitt,
                "loss": round(surprises[0] / surprises[1], 6),
                "closers": counts.closers,
                "sentences": len(sentences),
            }
        )
        for column, count in (("depth", counts.by_depth), ("distance", counts.by_distance)):
            records[f"accuracy_by_{column}"] += [
                {"split": split, column: value, "accuracy": share, "closers": closers}
                for value, share, closers in count.shares()
            ]
    return records | {"algorithm": list(algorithm.readings(network, splits["unseen_depth"][:most]))}


def _surprise(network: Network, sentences: Sentences, scores: np.ndarray) -> tuple[float, int]:
    """The summed negative log-likelihood of the tokens that training asks for, and their number."""
    shares = loss_weights(sentences, "token", closers_only=network.plan.family == "encoder")
    rows, targets = np.flatnonzero(shares), sentences.targets(network.plan.bracket_types)
    logs = scipy.special.log_softmax(scores, axis=1)
    return -float(logs[rows, targets[rows]].sum(dtype=np.float64)), len(rows)


def inspect(network: Network, splits: Mapping[Split, Sentences]) -> Records:
    samples = ((split, _sample_sentence(splits[split])) for split in EVALUATION)
    return {
        "projections": list(_projections(network, splits)),
        "attention": [row for split, one in samples for row in _attention(network, split, one)],
    }


def _projections(network: Network, splits: Mapping[Split, Sentences]) -> Iterator[dict[str, Any]]:
    """Layer 2's keys and queries on the first two singular vectors of those seen in training."""
    layer = algorithm.second_layer(network)
    names = [name for name in (f"{layer}.key", f"{layer}.query") if name in network.widths]
    axes: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for split in ("train", "unseen_depth") if names else ():
        sentences = splits[split][:PROJECTED_SENTENCES]
        pieces = [network.read(batch, names) for batch in as_inputs(network, sentences).batches()]
        depth = algorithm.depths(sentences)
        shown = np.unique(np.linspace(0, len(depth) - 1, PROJECTED_POINTS).astype(int))
        for name in names:
            x = np.concatenate([piece[name] for piece in pieces]).astype(np.float64)
            if name not in axes:
                axes[name] = x.mean(axis=0), np.linalg.svd(x - x.mean(axis=0), False).Vh[:2].T
            points = (x[shown] - axes[name][0]) @ axes[name][1]
            for level, (first, second) in zip(depth[shown].tolist(), points.round(4), strict=True):
                yield {"split": split, "component": name, "depth": level, "x": first, "y": second}


def _sample_sentence(sentences: Sentences) -> Sentences:
    """The first of those nearest to 24 brackets: enough to show nesting, and few enough to read."""
    return sentences[np.abs(sentences.lengths - 24).argmin(keepdims=True)]


def _attention(network: Network, split: Split, one: Sentences) -> Iterator[dict[str, Any]]:
    """Every head's weights on one sentence. `match` marks the opener of the closer asked for."""
    words = [WORDS[token] for token in one.brackets.tolist()]
    _, _, packed = next(as_inputs(network, one).pieces())
    for name, weights in network.attention(packed, len(words) + 1).items():
        slots = [*words, "END"] if algorithm.reads_own_token(network, name) else ["START", *words]
        match = np.arange(len(slots)) == algorithm.opener_slots(network, one, name)[:, None, None]
        for row, head, column in np.argwhere((weights >= _FAINT) | match).tolist():
            yield {
                "split": split,
                "component": name,
                "head": head + 1,
                "position": row,
                "predicts": [*words, "END"][row],
                "looks_at": column,
                "token": slots[column],
                "weight": round(float(weights[row, head, column]), 3),
                "match": bool(match[row, 0, column]),
            }
