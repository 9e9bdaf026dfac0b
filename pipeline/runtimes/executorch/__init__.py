"""ExecuTorch with XNNPACK. It runs `.pte` programs, which are lowered from torch graphs."""
