"""The public functions, one to a file, and the stages that they share."""
