"""A model's run, stored so that it can stand in for the model. `folder.py` has the format."""
