"""Patching attribution: which of A's parts, stitched into B, brings B round to A's view."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from twinlens.lens.components import Side
from twinlens.lens.engine.scores import Record
from twinlens.lens.row_index import Rows
from twinlens.lens.subjects import Subject

COLUMNS = [
    *("model_a", "model_b", "split", "component_a", "component_b"),
    *("kind", "share", "disagreements", "measure"),
]
READOUT = "readout"


@dataclass
class Switches:
    """Of the predictions on which the two disagree, how many the stitch turns into A's."""

    a: Side
    b: Side
    disagreements: int = 0
    switched: int = 0

    @property
    def share(self) -> float:
        return self.switched / self.disagreements if self.disagreements else math.nan

    def add(self, donor: Rows, host: Rows, stitched: np.ndarray) -> None:
        if donor.lines_up_with(host):
            differ = donor.values != host.values
            self.disagreements += int(differ.sum())
            self.switched += int((stitched == donor.values)[differ].sum())


def parting_records(
    switches: Iterable[Switches], subjects: Mapping[str, Subject], measure: str
) -> dict[tuple[str, Side, Side], Record]:
    """In B's forward order. A `total` carries all that came before it, and a `part` does not.

    What the last total leaves goes to the readout, and holds whatever a fitted map undid too.
    """
    by_pair: dict[tuple[str, str], list[Switches]] = defaultdict(list)
    for each in switches:
        by_pair[each.a.subject, each.b.subject].append(each)
    records = {}

    def note(a: Side, b: Side, kind: str, share: float, disagreements: int) -> None:
        values = (a.subject, b.subject, "", a.component, b.component, kind, share, disagreements)
        records[measure, a, b] = dict(zip(COLUMNS, (*values, measure), strict=True))

    for (a, b), found in by_pair.items():
        order, totals = list(subjects[b].widths), subjects[b].info.bottleneck_layers
        for each in sorted(found, key=lambda each: order.index(each.b.component)):
            kind = "total" if each.b.component in totals else "part"
            note(each.a, each.b, kind, each.share, each.disagreements)
        for each in found:
            if (
                each.a.component in subjects[a].info.bottleneck_layers[-1:]
                and each.b.component in totals[-1:]
            ):
                note(Side(a, READOUT), Side(b, READOUT), "part", 1 - each.share, each.disagreements)
    return records


def blame(parting: pd.DataFrame) -> "pd.Series[float]":
    """Each step's own share, largest first, averaged over the table's pairs.

    Where only totals were stitched, a layer's share is what it adds to the one before.
    """
    shares = parting.groupby(["kind", "component_b"], sort=False)["share"].mean().dropna()
    totals, parts = (shares[shares.index.get_level_values(0) == k] for k in ("total", "part"))
    totals, parts = totals.droplevel(0), parts.droplevel(0)
    added = totals - totals.shift(fill_value=0)
    if set(parts.index) - {READOUT}:
        added = added[:1]  # the embedding, which has nothing before it
    steps: pd.Series[float] = pd.concat([added, parts])
    return steps.sort_values(ascending=False, kind="stable")


def increment(parting: pd.DataFrame, layer: str) -> tuple[str, float, float] | None:
    """If `blame` gives this layer an increment: the layer before it, and both running totals."""
    totals = parting[parting["kind"] == "total"].groupby("component_b", sort=False)["share"].mean()
    totals = totals.dropna()
    if layer not in totals.index[1:]:
        return None
    earlier = totals.index[list(totals.index).index(layer) - 1]
    return earlier, float(totals[earlier]), float(totals[layer])
