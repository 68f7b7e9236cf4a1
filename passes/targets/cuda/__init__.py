"""The backend for NVIDIA GPUs, with tensor-core kernels that are written in inline PTX."""
