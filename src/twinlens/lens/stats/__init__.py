"""Moments, how far to trust a score, and whether one kind of score predicts another."""
