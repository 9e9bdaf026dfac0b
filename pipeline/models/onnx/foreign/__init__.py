"""Names the layers of ONNX files from other tools, using any hints left in the files."""
