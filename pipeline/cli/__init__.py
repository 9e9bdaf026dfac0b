"""The command line. Hydra composes here; everything below gets plain values."""
