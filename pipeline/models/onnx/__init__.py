"""The ONNX form: a file that a runtime runs, observed by adding graph outputs."""
