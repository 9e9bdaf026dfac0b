"""Runs modules and exported graphs on torch."""
