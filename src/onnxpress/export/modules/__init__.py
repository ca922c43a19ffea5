"""A user's own PyTorch module as a source. How to call it, and which inputs are valid, is learnt by running it."""
