"""Samples that are numbers already: in array files, in tensors, or from a loader."""
