"""The CPU convolution generator."""
