"""The model interface, its three forms (eager, graph, ONNX) and the layer names they share."""
