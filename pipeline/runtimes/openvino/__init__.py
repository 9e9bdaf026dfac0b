"""OpenVINO's CPU plugin. It runs ONNX files, and its own `.xml`."""
