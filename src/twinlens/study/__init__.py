"""The lab: from a study file to a run folder of trained models and their tables."""
