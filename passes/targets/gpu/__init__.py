"""What GPUs share, with kernels that have one source for all of them."""
