"""Compares models layer by layer, and weight by weight."""
