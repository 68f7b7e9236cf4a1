"""MLIR passes, one to a file."""
