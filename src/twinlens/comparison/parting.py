"""Where two networks part ways: which of A's parts, stitched into B, brings B round to A's view."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from twinlens.comparison.jobs import Side
from twinlens.subjects import Living, Rows

COLUMNS = [
    *("model_a", "model_b", "split", "component_a", "component_b"),
    *("kind", "share", "disagreements"),
]
READOUT = "readout"


@dataclass
class Switches:
    """Of the predictions on which the two disagree, how many the stitch turns into A's."""

    a: Side
    b: Side
    disagreements: int = 0
    switched: int = 0

    def add(self, donor: Rows, host: Rows, stitched: np.ndarray) -> None:
        if donor.lines_up_with(host):
            differ = donor.values != host.values
            self.disagreements += int(differ.sum())
            self.switched += int((stitched == donor.values)[differ].sum())


def table(switches: Iterable[Switches], subjects: Mapping[str, Living]) -> pd.DataFrame:
    """In B's forward order. A `total` carries all that came before it, and a `part` does not.

    What the last total leaves goes to the readout, and holds whatever the affine map undid too.
    """
    by_pair: dict[tuple[str, str], dict[Any, Switches]] = defaultdict(dict)
    for each in switches:
        by_pair[each.a.subject, each.b.subject][each.a, each.b] = each
    records = []
    for (a, b), found in by_pair.items():
        order, totals = list(subjects[b].widths), subjects[b].totals
        ends = [subjects[name].totals[-1:] for name in (a, b)]
        rest = []
        for each in sorted(found.values(), key=lambda each: order.index(each.b.component)):
            share = each.switched / each.disagreements if each.disagreements else math.nan
            names = (each.a.component, each.b.component)
            kind = "total" if each.b.component in totals else "part"
            records.append((a, b, "", *names, kind, share, each.disagreements))
            if [[name] for name in names] == ends:
                rest = [(a, b, "", READOUT, READOUT, "part", 1 - share, each.disagreements)]
        records += rest
    return pd.DataFrame(records, columns=COLUMNS)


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
