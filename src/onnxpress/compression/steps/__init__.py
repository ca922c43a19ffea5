"""The steps of tuning. Each has a function that applies a choice from a saved plan, and one that makes the choice."""
