"""The adapters for PyTorch modules and Hugging Face models."""
