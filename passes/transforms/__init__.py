"""The MLIR passes, one to a file, and the helpers that they share."""
