"""Export a user's own PyTorch module. How to call it, and which inputs are valid, is learnt by running it."""
