"""Load a Hugging Face checkpoint and wrap it for its task. Each exporter module has a function `parts`."""
