"""Turns labels, as people write them, into class indices."""
