"""Samples of sound, and their transcripts."""
