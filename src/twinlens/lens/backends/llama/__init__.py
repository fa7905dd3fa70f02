"""GGUF files, run by llama.cpp. These modules import its binding, so import them only on use."""
