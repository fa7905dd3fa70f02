"""What a check adds to a comparison: requirements, a culprit, and the scores of each example."""

REFERENCE, CANDIDATE = "reference", "candidate"
