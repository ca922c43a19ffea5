"""Structured pruning without training: drop the heads and neurons that a task does not need, and refit the rest."""
