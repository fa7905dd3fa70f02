"""Collect each subject's rows, look at them, and score them. `pipeline.py` calls the stages."""
