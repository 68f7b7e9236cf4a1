"""Code that all GPU backends share, including the portable kernels that run on any of them."""
