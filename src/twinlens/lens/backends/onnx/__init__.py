"""The backend for a model that was exported to ONNX, and is run by onnxruntime."""

from twinlens.lens.backends.onnx.backend import OnnxBackend

__all__ = ["OnnxBackend"]
