"""Scores whole models by their task."""
