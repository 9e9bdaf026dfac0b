"""Which kernel onnxruntime gives each layer, why, and whether it computes exactly."""
