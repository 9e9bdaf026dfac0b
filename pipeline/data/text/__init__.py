"""Samples of text, and their tokens."""
