"""What a study's models learn: a vocabulary, named splits, and the positions that are scored."""
