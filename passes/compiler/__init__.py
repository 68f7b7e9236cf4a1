"""Drives iree-compile and caches what it makes."""
