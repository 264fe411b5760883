"""What the torch backend adds on an NVIDIA GPU: Triton kernels and CUDA graphs."""
