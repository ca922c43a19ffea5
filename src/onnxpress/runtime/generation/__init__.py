"""Models that write text, a token at a time."""
