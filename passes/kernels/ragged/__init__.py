"""Kernels that reorder ragged batches. One binary serves every size."""
