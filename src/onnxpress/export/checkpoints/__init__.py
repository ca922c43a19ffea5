"""A Hugging Face checkpoint as a source: loading it, and giving it the head of its task."""
