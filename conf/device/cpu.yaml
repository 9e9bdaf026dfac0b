# Measure time and memory on the CPU.
name: cpu
