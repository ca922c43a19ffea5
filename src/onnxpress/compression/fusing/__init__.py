"""Write what the fused engine needs beside an ONNX file: its transformer layers as programs, and the rest as graphs."""
