"""The graph that onnxruntime really runs, and its profile, under the shared layer names."""
