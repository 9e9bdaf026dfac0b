"""Which kernel a runtime gives each layer, why, and whether the kernel computes correctly."""
