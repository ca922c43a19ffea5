"""Get reference answers from a model's own library, such as Transformers, to compare the finished bundle with."""
