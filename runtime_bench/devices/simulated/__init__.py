"""The `cuda-sim` device: a mock CUDA driver over the PTX simulator."""
