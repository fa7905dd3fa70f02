"""From checkpoints to a study's tables."""
