"""Plumbing that both wings use: files, tables, sizes, progress and randomness."""
