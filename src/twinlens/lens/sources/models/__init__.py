"""Models, and the examples that they are run on. `adapters.py` lists the frameworks."""
