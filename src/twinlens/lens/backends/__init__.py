"""How each kind of model is run. `base.py` says what a backend is, and `choose.py` lists them."""
