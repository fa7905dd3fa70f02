"""A faster way to train the published runs on a CPU. See docs/reproduction."""
