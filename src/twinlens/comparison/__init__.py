"""Subjects in, one pass over the inputs, a tidy table and warnings out."""
