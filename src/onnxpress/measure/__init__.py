"""Running models and comparing them. The only user of ONNX Runtime."""
