"""One file for each way of making samples into batches, and of parting a batch's outputs among them."""
