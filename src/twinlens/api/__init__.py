"""The public functions and result objects. The package root exports them."""
