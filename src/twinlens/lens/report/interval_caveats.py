"""What a reader must know about a comparison's intervals, which its table gives only row by row."""

from collections.abc import Iterator

import pandas as pd


def about_intervals(table: pd.DataFrame) -> Iterator[str]:
    having = table.dropna(subset="low")
    doubtful = having[having["note"].str.contains("interval may be")]
    if len(doubtful):
        yield (
            f"{len(doubtful):,} of the {len(having):,} intervals may miss the true value more than "
            "one time in twenty, mostly for want of independent inputs. Each such score's note "
            "says why. More inputs would help."
        )
    if ((having["value"] < having["low"]) | (having["value"] > having["high"])).any():
        yield (
            "Some scores lie outside their own intervals. A score on few inputs is biased, and its "
            "interval is for the score on endless inputs, with that bias taken out."
        )
