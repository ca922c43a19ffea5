"""The sweep behind docs/models.md: `python -m benchmarks.architectures --help`, from the repository's root."""
