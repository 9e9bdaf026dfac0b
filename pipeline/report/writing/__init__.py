"""Writes the report of a run or a sweep, and closes the reports of runs that were cut short."""
