"""The post-training algorithms. Each is written once, on the simulator."""
