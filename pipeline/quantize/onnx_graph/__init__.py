"""Rewrites of an ONNX graph: before it is quantized, and after."""
