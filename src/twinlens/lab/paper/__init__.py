"""The claims of Friedman et al. (2023), and their verdicts."""
