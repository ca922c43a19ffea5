"""Running a PyTorch module on arrays, and tracing it into a graph."""
