"""The answers that a model's own library gives to raw inputs, which every build ends by comparing its bundle with."""
