"""Streaming sums for the error between two models' tensors."""
