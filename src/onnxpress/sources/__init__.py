"""Models in: from the Hub, a folder or an ONNX file, to a float graph. The only user of torch and Transformers."""
