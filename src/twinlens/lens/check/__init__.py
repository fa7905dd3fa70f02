"""What a check adds to a comparison: requirements, a culprit, and the scores of each example."""

from typing import NamedTuple

REFERENCE, CANDIDATE = "reference", "candidate"
DIVERGENCES = ("kl_divergence", "rms_difference", "relative_error")
"""How far a result moved is the first of these that it has."""


class NotFinite(NamedTuple):
    """The candidate gives NaN or infinity, which fails a check whatever it requires."""

    component: str
    """The first that is not finite."""
    broken: int
    inputs: int
    split: str = ""
