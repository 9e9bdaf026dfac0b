"""Detects embedding models, and reads their sentence-transformers config."""
