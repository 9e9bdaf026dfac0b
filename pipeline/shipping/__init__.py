"""From a float model to the ONNX file to ship, with what lies beside it."""
