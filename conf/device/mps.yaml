# Time the models on an Apple GPU.
name: mps
