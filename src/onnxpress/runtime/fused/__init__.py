"""The fused engine: a model's transformer layers in our own kernels, and the rest of it in ONNX Runtime."""
