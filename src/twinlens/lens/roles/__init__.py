"""Scoring that must run the networks: attention, Fisher, stitching and stress."""
