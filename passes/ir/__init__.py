"""MLIR from Python: views of torch ops, the builder, index arithmetic and launches."""
