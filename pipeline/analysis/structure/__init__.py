"""Checks that need only the structure of a model."""
