"""The lens compares any networks. `run.py` is the one way in, and it never imports the lab."""
