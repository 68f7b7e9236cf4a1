"""Runs launch plans on NVIDIA GPUs, through the CUDA driver."""
