"""The analyses of speed and memory: `latency`, `memory`, `profile_ops` and `profile_module`."""
