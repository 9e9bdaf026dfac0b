# Time the models on an NVIDIA GPU; another one with device.name=cuda:1.
name: cuda
