"""The graph form: what `torch.export` gives, float or quantized, seen through an interpreter."""
