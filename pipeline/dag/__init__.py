"""Checks an experiment's graph of stages, and runs it."""
