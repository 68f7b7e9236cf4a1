"""Processors, through LLVM."""
