"""Lazy tensors, reading and writing ONNX files, and the helpers that edit a graph. The only user of protobuf."""
