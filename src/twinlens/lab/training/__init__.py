"""Training one model: batches, packing, the compiled step and checkpoints."""
