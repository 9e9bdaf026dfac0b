"""Compares two stored reports: what changed, which figures moved, and what is a regression."""
