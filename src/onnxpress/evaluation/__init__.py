"""Choose samples, and check a model's outputs, fidelity and speed against the original model's."""
