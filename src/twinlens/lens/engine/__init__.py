"""Scoring in passes over the rows, within a budget of memory."""
