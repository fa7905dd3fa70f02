"""Reading the algorithm: do keys and queries hold the depth, and is the opener attended to?"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from twinlens.lab.analysis.network import Network, as_inputs
from twinlens.lab.tasks.dyck.language import Sentences, nesting, partners
from twinlens.lab.tasks.examples import Examples
from twinlens.lens.stats.moments import principal_axes

SENTENCES = 200


def depths(sentences: Sentences) -> np.ndarray:
    """For each row, the depth just before the token to be predicted."""
    return sentences.by_row(nesting(sentences.opens) - sentences.opens, at_end=0)


def opener_slots(network: Network, sentences: Sentences, layer: str) -> np.ndarray:
    """For each row that predicts a closer, where that layer finds its opener; −1 for the others."""
    opener = partners(sentences.opens) - np.repeat(sentences.starts, sentences.lengths)
    slot = opener + (not reads_own_token(network, layer))
    return sentences.by_row(np.where(sentences.opens, -1, slot), at_end=-1)


def reads_own_token(network: Network, layer: str) -> bool:
    """An encoder's slot holds the token itself; a decoder's holds the one before it."""
    return network.plan.family == "encoder" or "cross" in layer or layer.startswith("encoder")


def second_layer(network: Network) -> str:
    return f"layer{min(2, network.plan.layers)}"


def readings(network: Network, examples: Examples) -> Iterator[dict[str, Any]]:
    """By depth, on sentences that go deeper than training did."""
    layer, examples = second_layer(network), examples[:SENTENCES]
    sentences = Sentences.of(examples)
    attention = f"{layer}.attention"
    if network.plan.family == "custom" or attention not in network.info.attention_layers:
        return
    names, found, on_opener = [f"{layer}.key", f"{layer}.query"], [], []
    inputs = as_inputs([network], examples)
    for _, piece, packed in inputs.pieces():
        found.append(network.activations(packed, names))
        weights = network.attention(packed, inputs.longest)[attention]
        slots = opener_slots(network, Sentences.of(piece), attention)
        on_opener.append(weights[slots >= 0, :, slots[slots >= 0]])

    depth = depths(sentences)
    odd = np.repeat(np.arange(len(sentences)) % 2 == 1, sentences.row_counts)
    for name in names if odd.any() else ():
        x, named = np.concatenate([each[name] for each in found]), np.empty_like(depth)
        for half in (odd, ~odd):
            named[half] = _probe(x[~half], depth[~half], x[half])
        yield from probe_readings(name, depth, named)
    heads = np.concatenate(on_opener)
    closing = sentences.by_row(~sentences.opens, at_end=False)
    yield from _by_depth("match", attention, depth[closing], heads[:, heads.sum(axis=0).argmax()])


def probe_readings(
    component: str, depth: np.ndarray, named: np.ndarray
) -> Iterator[dict[str, Any]]:
    """At each depth, the probe's recall as `value`, and its `precision` if it ever names that one.

    Recall alone flatters a rare depth, which the probe may name far more often than it occurs.
    """
    right = named == depth
    for record in _by_depth("probe", component, depth, right):
        when_named = right[named == record["depth"]]
        precision = round(float(when_named.mean()), 6) if len(when_named) else math.nan
        yield record | {"precision": precision}


def _probe(x: np.ndarray, labels: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Linear discriminant analysis with every depth equally likely, so rare ones get their due.

    It has a closed form and nothing to tune. It is fitted on deep sentences, because no probe
    could name a depth that it had never been shown.
    """
    classes, numbers = np.unique(labels, return_inverse=True)
    members = numbers == np.arange(len(classes))[:, None]
    means = members @ x.astype(np.float64) / members.sum(axis=1, keepdims=True)
    scatter = (residuals := x - means[numbers]).T @ residuals
    # A direction that holds depth exactly has no spread, and must not be dropped for that.
    scatter += 1e-9 * len(x) * (x.var(axis=0).sum() or 1) * np.eye(len(scatter))
    values, vectors = principal_axes(scatter)
    whitener, origin = vectors / np.sqrt(values), means.mean(axis=0)
    centres = (means - origin) @ whitener
    closeness = (unseen - origin) @ (whitener @ centres.T) - np.sum(centres**2, axis=1) / 2
    return np.asarray(classes[closeness.argmax(axis=1)])


def _by_depth(
    reading: str, component: str, depth: np.ndarray, values: np.ndarray
) -> Iterator[dict[str, Any]]:
    counts, sums = np.bincount(depth), np.bincount(depth, values)
    for level in np.flatnonzero(counts).tolist():
        value = round(float(sums[level] / counts[level]), 6)
        shared = {"reading": reading, "component": component}
        yield shared | {"depth": level, "value": value, "rows": int(counts[level])}
