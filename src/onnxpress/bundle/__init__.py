"""Bundles: the folder, its manifest, its reference answers and its pages."""
