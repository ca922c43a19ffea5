"""Autoregressive generation: the decoder loop, sampling, beam search and stopping rules."""
