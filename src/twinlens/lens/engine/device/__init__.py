"""Passes over arrays that lie on a device, from which only sums and summaries come back."""
