"""A look inside a model's last checkpoint: how it lays out depth, and where its heads look."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from twinlens.lab.analysis.network import Network, as_inputs
from twinlens.lab.analysis.records import Records
from twinlens.lab.paper import algorithm
from twinlens.lab.tasks.dyck.language import Sentences
from twinlens.lab.tasks.dyck.splits import EVALUATION
from twinlens.lab.tasks.dyck.text import WORDS
from twinlens.lab.tasks.examples import Examples

PROJECTED_SENTENCES, PROJECTED_POINTS = 200, 1200
_FAINT = 0.005  # an attention weight below this could not be seen, so it is not stored


def inspect(network: Network, splits: Mapping[str, Examples]) -> Records:
    samples = ((split, _sample_sentence(splits[split])) for split in EVALUATION)
    return {
        "projections": list(_projections(network, splits)),
        "attention": [row for split, one in samples for row in _attention(network, split, one)],
    }


def _projections(network: Network, splits: Mapping[str, Examples]) -> Iterator[dict[str, Any]]:
    """Layer 2's keys and queries on the first two singular vectors of those seen in training."""
    layer = algorithm.second_layer(network)
    names = [name for name in (f"{layer}.key", f"{layer}.query") if name in network.info.components]
    axes: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for split in ("train", "unseen_depth") if names else ():
        sentences = splits[split][:PROJECTED_SENTENCES]
        batches = as_inputs([network], sentences).batches()
        pieces = [network.activations(batch.content, names) for batch in batches]
        depth = algorithm.depths(Sentences.of(sentences))
        shown = np.unique(np.linspace(0, len(depth) - 1, PROJECTED_POINTS).astype(int))
        for name in names:
            x = np.concatenate([piece[name] for piece in pieces]).astype(np.float64)
            if name not in axes:
                axes[name] = x.mean(axis=0), np.linalg.svd(x - x.mean(axis=0), False).Vh[:2].T
            points = (x[shown] - axes[name][0]) @ axes[name][1]
            for level, (first, second) in zip(depth[shown].tolist(), points.round(4), strict=True):
                yield {"split": split, "component": name, "depth": level, "x": first, "y": second}


def _sample_sentence(sentences: Examples) -> Examples:
    """The first of those nearest to 24 brackets: enough to show nesting, and few enough to read."""
    return sentences[np.abs(sentences.row_counts - 25).argmin(keepdims=True)]


def _attention(network: Network, split: str, example: Examples) -> Iterator[dict[str, Any]]:
    """Every head's weights on one sentence. `match` marks the opener of the closer asked for."""
    one = Sentences.of(example)
    words = [WORDS[token] for token in one.brackets.tolist()]
    _, _, packed = next(as_inputs([network], example).pieces())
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
