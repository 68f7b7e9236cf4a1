"""Kernels for the tensor cores of NVIDIA GPUs, written with inline PTX."""
