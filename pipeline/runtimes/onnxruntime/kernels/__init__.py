"""Which kernel onnxruntime gives each layer, why, and whether the kernel computes exactly."""
