"""From raw texts and images to a graph's inputs, without Transformers."""
