"""Keeps the models that stages make, under keys that come from what they were made of."""
