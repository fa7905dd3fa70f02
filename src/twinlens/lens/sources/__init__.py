"""Things that can be compared, made into subjects."""
