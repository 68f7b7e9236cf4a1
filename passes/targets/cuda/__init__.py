"""NVIDIA GPUs, and kernels for their tensor cores, written with inline PTX."""
