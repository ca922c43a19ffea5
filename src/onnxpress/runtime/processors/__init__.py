"""Processors turn raw texts, images and recordings into batches of a graph's inputs, without Transformers."""
