"""The frontend, which traces signatures and torch models into torch-dialect MLIR."""
