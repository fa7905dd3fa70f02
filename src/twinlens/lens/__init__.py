"""The lens compares any networks. `pipeline.py` is the one way in, and it never imports the lab."""
