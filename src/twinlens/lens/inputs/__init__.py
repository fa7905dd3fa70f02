"""What each model is given (`encoding.py`), and which of its tokens are rows (`rows.py`)."""
