"""Files as named arrays. `saved.py` lists the formats."""
