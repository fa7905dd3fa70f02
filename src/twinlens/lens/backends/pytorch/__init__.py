"""The backends for PyTorch modules and Hugging Face models."""
