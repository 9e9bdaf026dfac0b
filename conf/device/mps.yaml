# Measure time and memory on an Apple GPU.
name: mps
