"""Everything that a checkpoint computes on some sentences, kept in memory."""

from typing import Any

import numpy as np
import psutil

from twinlens.errors import InputError, in_bytes
from twinlens.sources.arrays import Captured
from twinlens.study.network import Network, inputs_for


def capture_network(network: Network, source: Any) -> Captured:
    inputs, plan = inputs_for([network], source), network.plan
    longest = int(inputs.sentences.row_counts.max())
    per_row = sum(network.widths.values()) + 3 * plan.layers * plan.heads * longest
    if (needed := 2 * 4 * inputs.rows * per_row) > psutil.virtual_memory().available:
        raise InputError(
            f"Capturing {inputs.groups:,} sentences needs about {in_bytes(needed)}, more than is "
            "free. Capture fewer, or pass the checkpoints to compare, which keeps nothing."
        )
    batches = list(inputs.batches())
    pieces = [
        network.read(batch, network.widths) | network.attention(batch.content, longest)
        for batch in batches
    ]
    captured = Captured({name: np.concatenate([p[name] for p in pieces]) for name in pieces[0]})
    for field in ("groups", "labels", "scored"):
        setattr(captured, field, np.concatenate([getattr(batch, field) for batch in batches]))
    return captured
