"""Runs ONNX files on onnxruntime."""
