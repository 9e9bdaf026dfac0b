"""Readers of samples, and the batches that models are run on."""
