"""What a Dyck model's scores can be broken down by."""

import numpy as np

from twinlens.lab.tasks.dyck.language import end_token
from twinlens.lab.tasks.examples import Examples


def depth_and_distance(examples: Examples, types: int) -> dict[str, np.ndarray]:
    """For each row: how many brackets are open as it predicts; and if a closer comes next, how many
    positions back that was opened, or else NaN. At a closer they are those of the accuracy tables.
    """
    closes = examples.scored
    opens = (examples.targets % 2 == 1) & (examples.targets != end_token(types))
    steps = opens.astype(np.int32) - closes
    before = np.cumsum(steps) - steps
    depth = before - np.repeat(before[examples.starts], examples.row_counts)

    # Among the brackets of one depth, each closer comes straight after its opener.
    brackets = np.flatnonzero(opens | closes)
    by_depth = brackets[np.argsort((depth + opens)[brackets], kind="stable")]
    distance = np.full(len(steps), np.nan)
    distance[by_depth[1:]] = np.diff(by_depth)
    return {"depth": depth, "distance": np.where(closes & (depth > 0), distance, np.nan)}
