"""The Dyck languages: sentences, sampling, splits, text files and accuracy. NumPy only."""
