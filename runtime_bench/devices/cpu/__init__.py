"""Runs programs on the processor of this machine."""
