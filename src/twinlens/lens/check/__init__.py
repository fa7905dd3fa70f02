"""What a check adds to a comparison: requirements, a culprit, and the scores of each example."""

REFERENCE, CANDIDATE = "reference", "candidate"
DIVERGENCES = ("kl_divergence", "rms_difference", "relative_error")
"""How far a result moved is the first of these that it has."""
