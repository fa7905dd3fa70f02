"""Collect each subject's rows, look at them, and score them. `lens/run.py` calls the stages."""
