"""From raw texts, images and recordings to a graph's inputs, without Transformers."""
