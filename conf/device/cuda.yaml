# Measure time and memory on an NVIDIA or ROCm GPU. For a second GPU, set device.name=cuda:1.
name: cuda
