"""Files as named arrays. `formats.py` lists the formats."""
