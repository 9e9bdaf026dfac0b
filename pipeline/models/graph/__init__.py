"""The graph form: a float or quantized `torch.export` graph, observed through an interpreter."""
