"""Kernels for CUDA, ROCm, Vulkan and Metal, from one source."""
