"""What shows that a model gives embeddings, and how it wants them made."""
