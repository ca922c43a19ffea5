"""Quantize a float graph: choose the weights and their formats, and build the operators that read them."""
