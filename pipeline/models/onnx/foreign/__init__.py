"""Names the layers of ONNX files that other tools wrote, from whatever traces are left in them."""
