"""The ranges of tensors, and whether the quantizers fit them."""
