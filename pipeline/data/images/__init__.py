"""Samples from image files."""
