# Time the models on the CPU.
name: cpu
