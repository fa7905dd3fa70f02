"""The chart of a checkpoint's attention on one sentence."""

from collections.abc import Mapping

import altair as alt
import numpy as np
import pandas as pd

from twinlens.lab.analysis.network import Network
from twinlens.lab.paper.algorithm import reads_own_token
from twinlens.lab.tasks.examples import Examples
from twinlens.lens.report.style import ACCENT, GREY, Chart, data, label_of, styled

_CELL = 16
_WIDEST = 1000
"""In pixels. Panels go side by side as long as they fit in this."""


def attention_chart(
    network: Network, sentence: Examples, weights: Mapping[str, np.ndarray], edited: list[str]
) -> Chart:
    """Each layer's `weights` are queries × heads × keys."""
    panels = []
    for layer, by_head in weights.items():
        keys_in_encoder = reads_own_token(network, layer)
        queries = _labels(network, sentence, in_encoder=keys_in_encoder and "cross" not in layer)
        keys = _labels(network, sentence, in_encoder=keys_in_encoder)
        for head in range(by_head.shape[1]):
            panels.append(_panel(by_head[:, head], queries, keys, f"{layer}, head {head + 1}"))
    columns = max(1, _WIDEST // (_CELL * len(sentence.targets) + 100))
    title = f"{label_of(network.name)} at step {network.step:,}"
    title += f", with {label_of(', '.join(edited))} edited" if edited else ""
    return styled(alt.concat(*panels, columns=columns, title=title))


def _labels(network: Network, sentence: Examples, *, in_encoder: bool) -> list[str]:
    """Each position, with the token that is read there. An encoder's targets are masked."""
    vocabulary = network.task.outline.vocabulary
    words = [vocabulary[token] for token in (sentence.targets if in_encoder else sentence.inputs())]
    if in_encoder:
        words = ["?" if masked else x for x, masked in zip(words, sentence.scored, strict=True)]
    return [f"{position}  {label_of(word)}" for position, word in enumerate(words)]


def _panel(weights: np.ndarray, queries: list[str], keys: list[str], title: str) -> Chart:
    rows, columns = np.nonzero(weights)
    table = pd.DataFrame(
        {
            "query": np.array(queries)[rows],
            "key": np.array(keys)[columns],
            "weight": weights[rows, columns].astype(float).round(4),
        }
    )
    size = alt.Step(_CELL)
    chart = alt.Chart(data(table), width=size, height=size, view=alt.ViewBackground(stroke=GREY))
    return (
        chart.mark_rect()
        .encode(
            alt.X("key:O", title=["Key: the token", "that is attended to"]).scale(domain=keys),
            alt.Y("query:O", title=["Query: the token", "that attends"]).scale(domain=queries),
            alt.Color("weight:Q", title="Weight").scale(
                domain=[0, 1], range=["white", ACCENT], interpolate="rgb"
            ),
            tooltip=["query:O", "key:O", alt.Tooltip("weight:Q", format=".3f")],
        )
        .properties(title=alt.Title(title, fontWeight="normal"))
    )
