"""Embeddings: a vector for each sample, which is used to find similar ones."""
