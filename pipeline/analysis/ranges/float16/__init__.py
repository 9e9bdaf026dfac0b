"""Finds the tensors of a float16 model whose true values do not fit that type."""
