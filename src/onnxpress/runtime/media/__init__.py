"""Decode the files that a model takes as input: images, recordings and arrays."""
