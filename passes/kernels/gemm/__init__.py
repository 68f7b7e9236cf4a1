"""The GEMM family: convolutions, their gradients, and matmuls."""
