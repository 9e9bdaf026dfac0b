"""Timing, and the subprocess that measures."""

__all__: list[str] = []
