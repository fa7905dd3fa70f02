"""What is measured of each model alone: its accuracy, and a look inside its last checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinlens.dyck.accuracy import Accuracy
from twinlens.dyck.language import Sentences, nesting, partners
from twinlens.dyck.splits import EVALUATION, Split
from twinlens.dyck.text import WORDS
from twinlens.study.network import Network, SentenceInputs
from twinlens.subjects import LOGITS

Records = dict[str, list[dict[str, Any]]]
"""Rows for each of several tables."""

PROJECTED_SENTENCES, PROJECTED_POINTS = 200, 1200
_FAINT = 0.005  # an attention weight below this could not be seen, so it is not stored


def as_inputs(network: Network, sentences: Sentences) -> SentenceInputs:
    return SentenceInputs(sentences, network.plan.bracket_types, network.plan.max_length)


def accuracy(network: Network, splits: Mapping[Split, Sentences], most: int | None) -> Records:
    records: Records = {"accuracy": [], "accuracy_by_depth": [], "accuracy_by_distance": []}
    for split in EVALUATION:
        sentences, counts = splits[split][:most], Accuracy()
        for _, piece, packed in as_inputs(network, sentences).pieces():
            counts.add(piece, network.activations(packed, [LOGITS])[LOGITS])
        records["accuracy"].append(
            {
                "split": split,
                "accuracy": counts.overall,
                "hewitt": counts.hewitt,
                "closers": counts.closers,
                "sentences": len(sentences),
            }
        )
        for column, count in (("depth", counts.by_depth), ("distance", counts.by_distance)):
            records[f"accuracy_by_{column}"] += [
                {"split": split, column: value, "accuracy": share, "closers": closers}
                for value, share, closers in count.shares()
            ]
    return records


def inspect(network: Network, splits: Mapping[Split, Sentences]) -> Records:
    samples = ((split, _sample_sentence(splits[split])) for split in EVALUATION)
    return {
        "projections": list(_projections(network, splits)),
        "attention": [row for split, one in samples for row in _attention(network, split, one)],
    }


def _projections(network: Network, splits: Mapping[Split, Sentences]) -> Iterator[dict[str, Any]]:
    """Layer 2's keys and queries on the first two singular vectors of those seen in training."""
    layer = f"layer{min(2, network.plan.layers)}"
    names = [name for name in (f"{layer}.key", f"{layer}.query") if name in network.widths]
    axes: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for split in ("train", "unseen_depth") if names else ():
        sentences = splits[split][:PROJECTED_SENTENCES]
        pieces = [network.read(batch, names) for batch in as_inputs(network, sentences).batches()]
        # The depth just before the token to be predicted.
        depth = sentences.by_row(nesting(sentences.opens) - sentences.opens, at_end=0)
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
    opener = one.by_row(np.where(one.opens, -2, partners(one.opens)), at_end=-2)
    for name, weights in network.attention(packed, len(words) + 1).items():
        # An encoder's slot holds the token itself; a decoder's holds the one before it.
        encoded = network.plan.family == "encoder" or "cross" in name or name.startswith("encoder")
        slots = [*words, "END"] if encoded else ["START", *words]
        match = np.arange(len(slots)) == (opener + (not encoded))[:, None, None]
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
