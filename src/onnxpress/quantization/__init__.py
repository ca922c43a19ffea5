"""From a float graph to a smaller one: which weights, in which format, and the operators that read them."""
