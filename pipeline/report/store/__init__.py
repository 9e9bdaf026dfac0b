"""Writes and reads report folders."""
