"""A study's findings and figures, computed from its tables."""
