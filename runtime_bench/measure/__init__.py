"""Verifies compiled kernels against float64 and times them, one at a time or in sweeps."""
