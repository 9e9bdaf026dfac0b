"""The ONNX form: a file that onnxruntime runs, seen through extra outputs."""
