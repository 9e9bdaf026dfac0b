"""Writes the report of a run or a sweep, and closes that of one that was cut short."""
